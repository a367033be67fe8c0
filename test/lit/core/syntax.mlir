// RUN: presk-opt %s > %t
// RUN: filecheck %s < %t
// RUN: presk-opt %t | diff - %t
// RUN: presk-opt %s --print-op-generic | presk-opt | diff - %t

core.function "Réseau{2}.f" [T max 8, "τ"](
    parameter "θ.w" %w: !core.real<2, 4, 4>,
    input "x" %x: !core.real<seq: T, "größe": 4>,
    input "t" %t: !core.idx<4><seq: T>,
    input "m" %m: !core.mask<T, T>,
    input "k" %k: !core.key<>,
    input "slots" %slots: !core.idx<"τ"><T>,
    state "s" %s: !core.real<"τ", T, 4>) at<"f" "θ.psk":1:1[0, 9]> {
// CHECK:      core.function "Réseau{2}.f" [T max 8, "τ"](
// CHECK-NEXT:   parameter "θ.w" %w: !core.real<2, 4, 4>,
// CHECK-NEXT:   input "x" %x: !core.real<seq: T, "größe": 4>,
// CHECK:        state "s" %s: !core.real<"τ", T, 4>) at<"f" "θ.psk":1:1[0, 9]> {

  %third = core.constant "->" value<"2/6"> : !core.real<>
  %tenth = core.constant "->" value<"0.1d"> : !core.real<>
  %n = core.length "->" of<1 + 3*T/2 - "τ"> : !core.real<>
  %e = core.map mul %x, %third "ab,->ab" : !core.real<T, 4> at<"f/%3" "θ.psk":2:5[12, 17]>
  %r = core.real %t "a->a" : !core.real<T>
// CHECK-NEXT: %third = core.constant "->" value<"1/3"> : !core.real<>
// CHECK-NEXT: %tenth = core.constant "->" value<"0.1d"> : !core.real<>
// CHECK-NEXT: %n = core.length "->" of<3*T/2 - "τ" + 1> : !core.real<>
// CHECK-NEXT: %e = core.map mul %x, %third "ab,->ab" : !core.real<T, 4> at<"f/%3" "θ.psk":2:5[12, 17]>

  %turned = core.broadcast %x "ab->ba" : !core.real<4, T>
  %last = core.slice %x "ab->b" start<T - 1> : !core.real<4>
  %twice = core.concat %x, %e "ib,jb->kb" : !core.real<2*T, 4>
  %heads = core.reshape %x "am->hab" : !core.real<2, T, 2>
// CHECK:      %last = core.slice %x "ab->b" start<T - 1> : !core.real<4>

  %p = core.positions "->a" : !core.idx<T><T>
  %before = core.shift %p "a->a" by<-1> : !core.idx<T><T>
  %picked = core.gather %x, %t "av,a->a" : !core.real<T>
  %counts = core.scatter %r, %t "a,a->v" : !core.real<4>
  %new = core.remember %s, %x, %slots, %p "spd,rd,r,r->spd" : !core.real<"τ", T, 4>
// CHECK:      %before = core.shift %p "a->a" by<-1> : !core.idx<T><T>

  %total = core.sum %r, %m "b,ab->a" : !core.real<T>
  %top = core.maximum %x "ab->a" : !core.real<T>
  %some = core.any %m "ab->a" : !core.mask<T>
  %failed = core.check %some "a->" message<"a \22row\22 is empty"> : !core.mask<>
  %best = core.argmax %x "ab->a" : !core.idx<4><T>
  %scores = core.contract %x, %x "ak,bk->ab" : !core.real<T, T>
  %mean = core.mean %x "ab->" : !core.real<>
  %weights = core.softmax %scores, %m "ab,ab->ac" : !core.real<T, T>
  %loss = core.cross_entropy %x, %t "av,a->a" : !core.real<T>
// CHECK:      %failed = core.check %some "a->" message<"a \22row\22 is empty"> : !core.mask<>

  %k1 = core.split_key %k "->" part<1> : !core.key<>
  %drop = core.dropout_mask %k1, %tenth ",->a" : !core.real<T>
  %drawn = core.sample %k, %x ",av->a" : !core.idx<4><T>

  %y, %all = core.fold 2 reverse carry(%c = %x) layer(%l = %w) {
    %h = core.contract %c, %l "ak,kb->ab" : !core.real<T, 4>
    core.yield %h, %c
  }
// CHECK:      %y, %all = core.fold 2 reverse carry(%c = %x) layer(%l = %w) {
// CHECK:        core.yield %h, %c

  %g = core.gradient wrt(%v = %last) {
    %square = core.contract %v, %v "k,k->" : !core.real<>
    core.yield %square
  }
// CHECK:      %g = core.gradient wrt(%v = %last) {
  core.yield %y, %g, %new
}
