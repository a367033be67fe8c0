// RUN: presk-opt %s -p 'core-to-realize,realize-fuse,realize-layout{chip=avx2}' --split-input-file | filecheck %s

// Neither late axis fills whole vectors, so together they are the columns.
core.function "f" [](input "x" %x: !core.real<200, 50>, input "y" %y: !core.real<50, 7, 9>) {
  %z = core.contract %x, %y "ak,kbc->abc" : !core.real<200, 7, 9>
  core.yield %z
}
// CHECK: across "bc" down "a"

// -----

// Here whole vectors line up, and the product is large.
core.function "g" [](input "x" %x: !core.real<768, 512>, input "y" %y: !core.real<512, 512>) {
  %z = core.contract %x, %y "ak,kb->ab" : !core.real<768, 512>
  core.yield %z
}
// CHECK-LABEL: core.function "g"
// CHECK-NOT: across

// -----

// The batch lies innermost, whatever the lengths are at run time.
core.function "h" [M, K](input "x" %x: !core.real<M, K, 12>, input "y" %y: !core.real<K, 40, 12>) {
  %z = core.contract %x, %y "akc,kbc->abc" : !core.real<M, 40, 12>
  core.yield %z
}
// CHECK-LABEL: core.function "h"
// CHECK: across
