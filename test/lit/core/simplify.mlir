// RUN: presk-opt %s -p core-simplify --split-input-file | filecheck %s

core.function "shared" [](input "x" %x: !core.real<2, 2>) {
  %a = core.map exp %x "ab->ab" : !core.real<2, 2> at<"f/%1" "f.psk":1:1[0, 1]>
  %b = core.map exp %x "ab->ab" : !core.real<2, 2> at<"f/%2" "f.psk":2:1[2, 3]>
  %other = core.map exp %x "ab->ba" : !core.real<2, 2>
  %same = core.broadcast %b "ab->ab" : !core.real<2, 2>
  %turned = core.broadcast %b "ab->ba" : !core.real<2, 2>
  %unused = core.map log %x "ab->ab" : !core.real<2, 2>
  core.yield %a, %same, %other, %turned
}
// CHECK-LABEL: core.function "shared"
// CHECK: %a = core.map exp %x "ab->ab" : !core.real<2, 2> at<"f/%1"
// CHECK-NEXT: %other = core.map exp %x "ab->ba"
// CHECK-NEXT: %turned = core.broadcast %a "ab->ba"
// CHECK-NEXT: core.yield %a, %a, %other, %turned

// -----

// A check is kept although nothing reads it.
core.function "checked" [](input "m" %m: !core.mask<3>) {
  %failed = core.check %m "a->" message<"no"> : !core.mask<>
  core.yield %m
}
// CHECK-LABEL: core.function "checked"
// CHECK: core.check %m

// -----

core.function "invariant" [](input "x" %x: !core.real<2>, parameter "w" %w: !core.real<3, 2>) {
  %y = core.fold 3 carry(%h = %x) layer(%own = %w) {
    %fixed = core.map exp %x "a->a" : !core.real<2>
    %gain = core.map mul %own, %fixed "a,a->a" : !core.real<2>
    %next = core.map mul %h, %gain "a,a->a" : !core.real<2>
    core.yield %next
  }
  core.yield %y
}
// CHECK-LABEL: core.function "invariant"
// CHECK: %fixed = core.map exp %x
// CHECK-NEXT: %y = core.fold 3
// CHECK-NEXT: %gain = core.map mul %own, %fixed

// -----

core.function "no layers" [](input "x" %x: !core.real<2>, parameter "w" %w: !core.real<0, 2>) {
  %y = core.fold 0 carry(%h = %x) layer(%own = %w) {
    %next = core.map mul %h, %own "a,a->a" : !core.real<2>
    core.yield %next
  }
  core.yield %y
}
// CHECK-LABEL: core.function "no layers"
// CHECK-NOT: core.fold
// CHECK: core.yield %x

// -----

core.function "merges" [](input "x" %x: !core.real<2, 3, 4>) {
  %inner = core.reshape %x "abc->mc" : !core.real<6, 4>
  %all = core.reshape %inner "mc->n" : !core.real<24>
  core.yield %all
}
// CHECK-LABEL: core.function "merges"
// CHECK-NOT: %inner
// CHECK: %all = core.reshape %x

// -----

// A carry that only feeds itself goes, and one that never changes is read from outside.
core.function "carries" [](
    input "x" %x: !core.real<2>, input "k" %k: !core.key<>, input "c" %c: !core.real<2>,
    parameter "w" %w: !core.real<3, 2>, parameter "idle" %idle: !core.real<3>) {
  %y, %key, %same, %all = core.fold 3 carry(%h = %x, %old = %k, %kept = %c) layer(%own = %w, %i = %idle) {
    %new = core.split_key %old "->" part<0> : !core.key<>
    %gain = core.map add %own, %kept "a,a->a" : !core.real<2>
    %next = core.map mul %h, %gain "a,a->a" : !core.real<2>
    core.yield %next, %new, %kept, %gain
  }
  core.yield %y, %same
}
// CHECK-LABEL: core.function "carries"
// CHECK: %y = core.fold 3 carry(%h = %x) layer(%own = %w) {
// CHECK-NEXT: %gain = core.map add %own, %c
// CHECK-NEXT: %next = core.map mul
// CHECK-NEXT: core.yield %next{{$}}
// CHECK: core.yield %y, %c
