// RUN: presk-opt %s -p core-differentiate --split-input-file | filecheck %s --check-prefixes CHECK,STORE
// RUN: presk-opt %s -p 'core-differentiate{remat=recompute}' --split-input-file | filecheck %s --check-prefixes CHECK,AGAIN

// A contraction's adjoint is a contraction, and a broadcast's a sum. `x` is a constant here.
// CHECK-LABEL: core.function "linear"
core.function "linear" [B](
    input "x" %x: !core.real<B, 3>, input "w" %w: !core.real<3, 2>, input "b" %b: !core.real<2>) {
  %dw, %db, %unused = core.gradient wrt(%u = %w, %v = %b, %z = %x) {
    %h = core.contract %x, %u "ak,kn->an" : !core.real<B, 2> at<"f/%3" "f.psk":2:1[4, 9]>
    %y = core.map add %h, %v "an,n->an" : !core.real<B, 2>
    %loss = core.sum %y "an->" : !core.real<>
    core.yield %loss
  }
  core.yield %dw, %db, %unused
}
// CHECK:      %loss = core.sum %y
// CHECK-NEXT: %[[ONE:.*]] = core.constant "->" value<"1">
// CHECK-NEXT: %[[CT:.*]] = core.broadcast %[[ONE]] "->an"
// CHECK-NEXT: %db = core.sum %[[CT]] "an->n"
// CHECK-NEXT: %dw = core.contract %[[CT]], %x "an,ak->kn" : !core.real<3, 2> at<"f.vjp/%3" "f.psk":2:1[4, 9]>
// CHECK-NEXT: %unused = core.constant "->ab" value<"0"> : !core.real<B, 3>
// CHECK-NEXT: core.yield %dw, %db, %unused

// -----

// The sweep of a fold runs the other way, and each layer gets its own dropout mask: stored, or
// drawn again from that layer's key. The rate is the same in every layer, and is never stacked.
// CHECK-LABEL: core.function "layers"
core.function "layers" [](input "x" %x: !core.real<4>, input "k" %k: !core.key<>) {
  %dx = core.gradient wrt(%v = %x) {
    %y, %last = core.fold 3 carry(%c = %v, %key = %k) {
      %rate = core.constant "->" value<"1/4"> : !core.real<>
      %mask = core.dropout_mask %key, %rate ",->a" : !core.real<4>
      %next = core.split_key %key "->" part<1> : !core.key<>
      %dropped = core.map mul %c, %mask "a,a->a" : !core.real<4>
      core.yield %dropped, %next
    }
    %loss = core.sum %y "a->" : !core.real<>
    core.yield %loss
  }
  core.yield %dx
}
// CHECK:      %y, %last, %[[KEPT:.*]] = core.fold 3 carry(%c = %x, %key = %k) {
// STORE:        core.yield %dropped, %next, %mask
// AGAIN:        core.yield %dropped, %next, %key
// CHECK:      %dx = core.fold 3 reverse carry(%[[CT:.*]] = %{{.*}}) layer(%[[ITEM:.*]] = %[[KEPT]]) {
// STORE-NEXT:   core.map mul %[[CT]], %[[ITEM]]
// AGAIN-NEXT:   core.constant
// AGAIN-NEXT:   %[[MASK:.*]] = core.dropout_mask %[[ITEM]],
// AGAIN-NEXT:   core.map mul %[[CT]], %[[MASK]]
// CHECK-NEXT:   core.yield

// -----

// The adjoint of a masked contraction keeps the mask as its support.
// CHECK-LABEL: core.function "masked"
core.function "masked" [](input "s" %s: !core.real<2, 2>, input "m" %m: !core.mask<2, 2>) {
  %dv = core.gradient wrt(%v = %s) {
    %p = core.softmax %s, %m "ab,ab->ac" : !core.real<2, 2>
    %o = core.contract %p, %v "ts,sd->td" : !core.real<2, 2>
    %loss = core.sum %o "td->" : !core.real<>
    core.yield %loss
  }
  core.yield %dv
}
// CHECK: %dv = core.contract %{{.*}}, %p, %m "td,ts,ts->sd"

// -----

// A gradient of a gradient.
// CHECK-LABEL: core.function "curvature"
core.function "curvature" [](input "x" %x: !core.real<>) {
  %second = core.gradient wrt(%u = %x) {
    %first = core.gradient wrt(%v = %u) {
      %y = core.map sin %v "->" : !core.real<>
      core.yield %y
    }
    core.yield %first
  }
  core.yield %second
}
// CHECK-NOT: core.gradient
// CHECK:     core.map cos %x
// CHECK:     core.map sin %x
// CHECK:     %second = core.map neg
