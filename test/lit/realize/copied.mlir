// RUN: presk-opt %s -p 'core-to-realize,realize-fuse,realize-layout{chip=avx2}' --split-input-file | filecheck %s

// Neither late axis fills whole vectors, so the lanes run along the first and those two are rows.
core.function "f" [](input "x" %x: !core.real<200, 50>, input "y" %y: !core.real<50, 7, 9>) {
  %z = core.contract %x, %y "ak,kbc->abc" : !core.real<200, 7, 9>
  core.yield %z
}
// CHECK: across "a" down "bc"

// -----

// Here whole vectors line up.
core.function "g" [](input "x" %x: !core.real<200, 50>, input "y" %y: !core.real<50, 64>) {
  %z = core.contract %x, %y "ak,kb->ab" : !core.real<200, 64>
  core.yield %z
}
// CHECK-LABEL: core.function "g"
// CHECK-NOT: across
