// RUN: presk-opt %s --split-input-file -p 'core-to-realize{weights="w:bf16"}' | filecheck %s

// Arithmetic with one reader joins that reader's nest, but never a contraction's.
core.function "absorbed" [N](input "x" %x: !core.real<N, 8>, parameter "w" %w: !core.real<8, 4>,
    parameter "b" %b: !core.real<4>) {
  %e = core.map exp %x "ab->ab" : !core.real<N, 8>
  %y = core.contract %e, %w "ak,kn->an" : !core.real<N, 4>
  %z = core.map add %y, %b "an,n->an" : !core.real<N, 4>
  %t = core.map tanh %z "an->an" : !core.real<N, 4>
  core.yield %t
}
// CHECK-LABEL: "absorbed"
// CHECK:       parameter "w"
// CHECK-NEXT:  input "b"
// CHECK-SAME:  storage = [#realize.storage<f32>, #realize.storage<bf16>, #realize.storage<f32>]
// CHECK:       realize.nest f32
// CHECK-NEXT:    core.map exp
// CHECK-NEXT:    core.yield
// CHECK:       realize.nest f32
// CHECK-NEXT:    core.contract
// CHECK-NEXT:    core.yield
// CHECK:       realize.nest f32
// CHECK-NEXT:    core.map add
// CHECK-NEXT:    core.map tanh
// CHECK-NEXT:    core.yield

// -----

// A view is repeated in each reader. What would be computed once for each row is stored.
core.function "shared" [N](input "x" %x: !core.real<N, 4>, parameter "w" %w: !core.real<8>) {
  %v = core.slice %w "a->b" start<2> : !core.real<4>
  %e = core.map exp %v "b->b" : !core.real<4>
  %y = core.map mul %x, %e "ab,b->ab" : !core.real<N, 4>
  %z = core.map add %y, %v "ab,b->ab" : !core.real<N, 4>
  core.yield %z
}
// CHECK-LABEL: "shared"
// CHECK:       realize.nest
// CHECK-NEXT:    core.slice %w
// CHECK-NEXT:    core.map exp
// CHECK-NEXT:    core.yield
// CHECK:       realize.nest
// CHECK-NEXT:    core.map mul
// CHECK-NEXT:    core.slice %w
// CHECK-NEXT:    core.map add

// -----

// Each result has a nest of its own to write it.
core.function "copied" [](parameter "w" %w: !core.real<8>) {
  core.yield %w, %w
}
// CHECK-LABEL: "copied"
// CHECK:       %[[FIRST:.*]] = realize.group
// CHECK:         core.broadcast %w "a->a"
// CHECK:       %[[SECOND:.*]] = realize.group
// CHECK:         core.broadcast %w "a->a"
// CHECK:       core.yield %[[FIRST]], %[[SECOND]]
