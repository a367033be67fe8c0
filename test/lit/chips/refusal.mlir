// RUN: presk-opt %s --load %S/Inputs/chips.py -p 'realize-fuse{chip=picky}' --split-input-file --verify-diagnostics | filecheck %s

// A group that the chip runs as its parts is taken apart.
core.function "f" [](input "x" %x: !core.real<8>) attributes {storage = [#realize.storage<f32>]} {
  %y = realize.group chain tiles<> {
    %a = realize.nest f32 <> {
      %e = core.map exp %x "a->a" : !core.real<8>
      core.yield %e
    }
    %b = realize.nest f32 <> {
      %e = core.map exp %a "a->a" : !core.real<8>
      core.yield %e
    }
    core.yield %b
  }
  core.yield %y
}
// CHECK: realize.group nest
// CHECK: realize.group nest

// -----

core.function "f" [](input "x" %x: !core.real<8>) attributes {storage = [#realize.storage<f32>]} {
  %y = realize.group nest tiles<> {
    %a = realize.nest f32 <> {
      %s = core.sum %x "a->" : !core.real<> at<"f/%1" "net.psk":2:5[30, 36]>
      core.yield %s
    }
    core.yield %a
  }
  core.yield %y
}
// CHECK: [E7005] the chip `picky` cannot run this sum: it has no adder (net.psk:2:5)

// -----

core.function "f" [](input "x" %x: !core.real<8>) attributes {storage = [#realize.storage<f32>]} {
  %y = realize.group chain tiles<> {
    %a = realize.nest f32 <> {
      %s = core.sum %x "a->" : !core.real<>
      core.yield %s
    }
    core.yield %a
  }
  core.yield %y
}
// CHECK: cannot run this chain: chain runs as its parts, and its sum is refused: it has no adder

// -----

core.function "f" [](input "x" %x: !core.real<8>) attributes {storage = [#realize.storage<f32>]} {
  %y = realize.group norm tiles<> {
    %a = realize.nest f32 <> {
      %e = core.map sqrt %x "a->a" : !core.real<8>
      core.yield %e
    }
    core.yield %a
  }
  core.yield %y
}
// CHECK: cannot run this norm: norm: no roots
