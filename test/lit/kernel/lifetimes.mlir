// RUN: presk-opt %s -p kernel-lifetimes | filecheck %s

kernel.function "k"(%task: i64, %worker: i64, %from: ptr, %to: ptr) {
}
kernel.host "f" cpu "portable" {
  %n = kernel.dim "N"
  %x = kernel.buffer <input "x" real f32 [4]>
  %early = kernel.buffer <temporary "early" real f32 [4]>
  %local = kernel.buffer <temporary "local" real f32 [4]>
  %carried = kernel.buffer <temporary "carried" real f32 [4]>
  %stack = kernel.buffer <temporary "stack" real f32 [N, 4]>
  %unused = kernel.buffer <temporary "unused" real f32 [4]>
  kernel.launch %n, %x, %early <"k">
  %last = kernel.for %i below %n carry(%p = %carried) {
    kernel.launch %n, %early, %local <"k">
    kernel.launch %n, %local, %p <"k">
    %layer = kernel.offset %stack, %i : ptr
    kernel.launch %n, %x, %layer <"k">
    kernel.yield %p
  }
  kernel.launch %n, %last, %stack <"k">
}
// Whatever a later turn of the loop needs lives through all of the loop.
// CHECK:      <input "x" real f32 [4]>
// CHECK-NEXT: "early" real f32 [4] live [0, 3]>
// CHECK-NEXT: "local" real f32 [4] live [1, 2]>
// CHECK-NEXT: "carried" real f32 [4] live [1, 4]>
// CHECK-NEXT: "stack" real f32 [N, 4] live [1, 4]>
// CHECK-NEXT: kernel.launch
