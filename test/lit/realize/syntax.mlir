// RUN: presk-opt %s --split-input-file --verify-diagnostics | filecheck %s

core.function "f" [N](input "x" %x: !core.real<N, 8>) attributes {storage = [#realize.storage<bf16 order [1, 0] blocked 1 panel 16>]} {
  %y = realize.group chain tiles<64, 0> {
    %n = realize.nest f32 <tiled "ab" width 16> {
      %e = core.map exp %x "ab->ab" : !core.real<N, 8>
      core.yield %e
    }
    core.yield %n
  }
  core.yield %y
}
// CHECK:      #realize.storage<bf16 order [1, 0] blocked 1 panel 16>
// CHECK-NEXT: %y = realize.group chain tiles<64, 0> {
// CHECK-NEXT:   %n = realize.nest f32 <tiled "ab" width 16> {
// CHECK-NEXT:     %e = core.map exp %x "ab->ab" : !core.real<N, 8>

// -----

core.function "f" [](input "x" %x: !core.real<8>) {
  %y = realize.group magic tiles<> {
    %n = realize.nest f32 <> {
      %e = core.map exp %x "a->a" : !core.real<8>
      core.yield %e
    }
    core.yield %n
  }
  core.yield %y
}
// CHECK: `magic` is no class of fused op

// -----

core.function "f" [](input "x" %x: !core.real<8>) {
  %y = realize.group nest tiles<4> {
    %n = realize.nest f32 <tiled "z"> {
      %e = core.map exp %x "a->a" : !core.real<8>
      core.yield %e
    }
    core.yield %n
  }
  core.yield %y
}
// CHECK: the nest has no label "z"

// -----

core.function "f" [](input "x" %x: !core.real<8>) {
  %y = realize.group nest tiles<4, 4> {
    %n = realize.nest f32 <tiled "a"> {
      %e = core.map exp %x "a->a" : !core.real<8>
      core.yield %e
    }
    core.yield %n
  }
  core.yield %y
}
// CHECK: each nest needs a label of one length for each axis of the tiles
