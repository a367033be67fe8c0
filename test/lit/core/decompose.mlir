// RUN: presk-opt %s -p core-decompose --split-input-file | filecheck %s

// The parts keep the origin of the whole.
core.function "mean" [T](input "x" %x: !core.real<T, 4>) {
  %m = core.mean %x "ab->" : !core.real<> at<"f/%1" "f.psk":1:2[1, 5]>
  core.yield %m
}
// CHECK-LABEL: core.function "mean"
// CHECK: %[[T:.*]] = core.length "->" of<T> : !core.real<> at<"f/%1" "f.psk":1:2[1, 5]>
// CHECK: %[[COUNT:.*]] = core.map mul %[[T]], %
// CHECK: %[[SUM:.*]] = core.sum %x "ab->" : !core.real<> at<"f/%1" "f.psk":1:2[1, 5]>
// CHECK: %m = core.map div %[[SUM]], %[[COUNT]] ",->" : !core.real<> at<"f/%1"

// -----

// isl proves that a causal mask leaves no row empty, so nothing is checked.
core.function "causal" [T](input "x" %x: !core.real<T, T>) {
  %t = core.positions "->a" : !core.idx<T><T>
  %mask = core.map le %t, %t "s,t->ts" : !core.mask<T, T>
  %p = core.softmax %x, %mask "ts,ts->tu" : !core.real<T, T>
  core.yield %p
}
// CHECK-LABEL: core.function "causal"
// CHECK: %[[TOP:.*]] = core.maximum %x, %mask "ts,ts->t"
// CHECK-NEXT: %[[LESS:.*]] = core.map sub %x, %[[TOP]]
// CHECK-NEXT: %[[EXP:.*]] = core.map exp %[[LESS]]
// CHECK-NEXT: %[[TOTAL:.*]] = core.sum %[[EXP]], %mask "ts,ts->t"
// CHECK-NEXT: %[[SHARE:.*]] = core.map div %[[EXP]], %[[TOTAL]]
// CHECK-NOT: core.check
// CHECK: %p = core.map where %mask, %[[SHARE]], %

// -----

// The first row of a strict mask is empty.
core.function "strict" [T](input "x" %x: !core.real<T, T>) {
  %t = core.positions "->a" : !core.idx<T><T>
  %mask = core.map lt %t, %t "s,t->ts" : !core.mask<T, T>
  %p = core.softmax %x, %mask "ts,ts->tu" : !core.real<T, T>
  core.yield %p
}
// CHECK-LABEL: core.function "strict"
// CHECK: core.check %{{.*}} message<"a softmax row is fully masked">

// -----

core.function "given" [](input "x" %x: !core.real<2, 3>, input "m" %mask: !core.mask<2, 3>) {
  %p = core.softmax %x, %mask "ts,ts->tu" : !core.real<2, 3>
  core.yield %p
}
// CHECK-LABEL: core.function "given"
// CHECK: %[[KEPT:.*]] = core.any %mask "ts->t"
// CHECK-NEXT: core.check %[[KEPT]] "a->" message<"a softmax row is fully masked">

// -----

core.function "loss" [](input "z" %z: !core.real<2, 3>, input "t" %t: !core.idx<3><2>) {
  %loss = core.cross_entropy %z, %t "bv,b->b" : !core.real<2>
  %total = core.sum %loss "b->" : !core.real<>
  core.yield %total
}
// CHECK-LABEL: core.function "loss"
// CHECK: %[[LESS:.*]] = core.map sub %z, %
// CHECK: %[[CHOSEN:.*]] = core.gather %[[LESS]], %t "bv,b->b"
// CHECK-NEXT: %[[LOG:.*]] = core.map log
// CHECK-NEXT: %loss = core.map sub %[[LOG]], %[[CHOSEN]]
// CHECK-NEXT: %total = core.sum %loss "b->"

// -----

// Only a rate that is not known to be right is checked.
core.function "rates" [](input "k" %k: !core.key<>, input "r" %r: !core.real<>) {
  %half = core.constant "->" value<"1/2"> : !core.real<>
  %known = core.dropout_mask %k, %half ",->a" : !core.real<3>
  %given = core.dropout_mask %k, %r ",->a" : !core.real<3>
  core.yield %known, %given
}
// CHECK-LABEL: core.function "rates"
// CHECK-NOT: core.check
// CHECK: %known = core.dropout_mask
// CHECK: core.check
// CHECK: %given = core.dropout_mask

// -----

// A pad reads the nearest element, and an axis of a run-time length may have none.
core.function "pads" [T](input "x" %x: !core.real<T, 4>) {
  %fixed = core.pad %x "ab->ac" before<1> : !core.real<T, 6>
  %open = core.pad %fixed "ab->cb" before<2> : !core.real<T + 2, 6>
  core.yield %open
}
// CHECK-LABEL: core.function "pads"
// CHECK: %fixed = core.pad
// CHECK-NEXT: %[[ZEROS:.*]] = core.constant "->ab" value<"0"> : !core.real<2, 6>
// CHECK-NEXT: core.concat %[[ZEROS]], %fixed
