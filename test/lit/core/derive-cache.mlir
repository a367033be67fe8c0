// RUN: presk-opt %s --split-input-file --verify-diagnostics -p core-decompose,core-carry-support,core-simplify,core-derive-cache,core-simplify | filecheck %s

// Nothing looks back, so nothing is kept.
core.function "pointwise" [T max 8](input "x" %x: !core.real<T, 2>) {
  %y = core.map exp %x "ab->ab" : !core.real<T, 2>
  core.yield %y
}
// CHECK-LABEL: core.function "pointwise" ["$rows", "$picked", "$sequences", "$capacity", "$past" max 8](
// CHECK-NOT: state
// CHECK: %[[PICKED:.*]] = core.gather %x, %picks
// CHECK-NEXT: core.map exp %[[PICKED]] "ab->ab" : !core.real<{{.*}}"$picked", 2>

// -----

// Keys and values are kept, one state a layer; queries are not.
core.function "attention" [T](parameter "w" %w: !core.real<3, 2>, input "x" %x: !core.real<T, 2>) {
  %t = core.positions "->a" : !core.idx<T><T>
  %mask = core.map le %t, %t "s,t->ts" : !core.mask<T, T>
  %y = core.fold 3 carry(%h = %x) layer(%gain = %w) {
    %q = core.map mul %h, %gain "td,d->td" : !core.real<T, 2>
    %k = core.map sin %h "td->td" : !core.real<T, 2>
    %v = core.map cos %h "td->td" : !core.real<T, 2>
    %scores = core.contract %q, %k "td,sd->ts" : !core.real<T, T>
    %p = core.softmax %scores, %mask "ts,ts->tu" : !core.real<T, T>
    %mixed = core.contract %p, %v "ts,sd->td" : !core.real<T, 2>
    core.yield %mixed
  }
  core.yield %y
}
// CHECK-LABEL: core.function "attention"
// CHECK: state "$state0" %{{.*}}: !core.real<3, slot: "$sequences", position: "$capacity", 2>,
// CHECK-NEXT: state "$state1" %{{.*}}: !core.real<3, slot: "$sequences", position: "$capacity", 2>)
// CHECK: core.fold 3
// CHECK: core.remember %{{.*}}, %k, %slots, %positions
// CHECK: core.remember %{{.*}}, %v, %slots, %positions
// CHECK-NOT: core.remember

// -----

core.function "shifted" [T](input "x" %x: !core.real<T + 1>) {
  %before = core.slice %x "a->b" start<0> : !core.real<T>
  %now = core.slice %x "a->b" start<1> : !core.real<T>
  %change = core.map sub %now, %before "a,a->a" : !core.real<T>
  core.yield %change
}
// It looks only one position back, so a ring is enough.
// CHECK-LABEL: core.function "shifted"
// CHECK: %[[PLACE:.*]] = core.wrap %positions
// CHECK: core.remember %{{.*}}, %x, %slots, %[[PLACE]] {{.*}} position: 640>
// CHECK: core.shift %{{.*}} "a->a" by<-1>
// CHECK: core.check {{.*}} message<"the sequence needs 2 positions or more">

// -----

core.function "unmasked" [T](input "x" %x: !core.real<T>) {
  %total = core.sum %x "a->" : !core.real<> at<"f/%1" "f.psk":3:7[20, 26]>
  %share = core.map div %x, %total "a,->a" : !core.real<T>
  core.yield %share
}
// CHECK: [E7001] cannot derive a cache: {{.*}}f.psk:3:7 lets a position read a later one

// -----

core.function "anticausal" [T](input "x" %x: !core.real<T>) {
  %t = core.positions "->a" : !core.idx<T><T>
  %mask = core.map le %t, %t "t,s->ts" : !core.mask<T, T>
  %square = core.broadcast %x "s->ts" : !core.real<T, T>
  %rest = core.sum %square, %mask "ts,ts->t" : !core.real<T> at<"f/%4" "f.psk":5:3[40, 46]>
  core.yield %rest
}
// CHECK: [E7001] cannot derive a cache: {{.*}}f.psk:5:3 lets a position read a later one
