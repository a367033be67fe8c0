// RUN: presk-opt %s -p 'core-to-realize{weights="w:f32,e:f32"},realize-fuse,realize-layout{chip=avx2}' | filecheck %s
// RUN: presk-opt %s -p 'core-to-realize{weights="w:f32,e:f32"},realize-fuse,realize-layout{chip=avx512}' | filecheck %s --check-prefix=WIDE

// Weights lie in panels along the result's axis, whichever of their axes that is.
core.function "f" [N](input "x" %x: !core.real<N, 40>, parameter "w" %w: !core.real<3, 40, 40>,
    parameter "e" %e: !core.real<1000, 40>) {
  %h = core.fold 3 carry(%c = %x) layer(%l = %w) {
    %y = core.contract %c, %l "ak,kn->an" : !core.real<N, 40>
    core.yield %y
  }
  %z = core.contract %h, %e "ak,vk->av" : !core.real<N, 1000>
  core.yield %z
}
// CHECK:      #realize.storage<f32>,
// CHECK-SAME: #realize.storage<f32 order [0, 2, 1] blocked 2 panel 16>,
// CHECK-SAME: #realize.storage<f32 order [0, 1] blocked 0 panel 16>
// CHECK-SAME: cpu = #core.text<"avx2">
// CHECK:      realize.group nest tiles<144, 32>
// CHECK-NEXT: realize.nest f32 <tiled "an" width 16 lanes "n" rows 6
// CHECK:      realize.nest f32 <tiled "av" width 16 lanes "v" rows 6

// WIDE:       blocked 2 panel 32
// WIDE:       realize.nest f32 <tiled "an" width 32 lanes "n" rows 8
