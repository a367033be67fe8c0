// RUN: presk-translate --to c %s | filecheck %s

// An address that is only prefetched may be out of range, so no pointer is added to for it.
kernel.function "copy"(%task: i64, %worker: i64, %x: ptr, %near: i64, %far: i64) {
  %p = kernel.offset %x, %near : ptr
  %q = kernel.offset %p, %far : ptr
  %r = kernel.offset %q, %far : ptr
  kernel.prefetch <64> %r
  kernel.prefetch <128> %p
  %v = kernel.load <0> %p : f32
  kernel.store <0> %x, %v
}
kernel.host "f" cpu "avx2" {
  %n = kernel.dim "N" max 64
  %x = kernel.buffer <temporary "" real f32 [N] live [0, 0]>
  kernel.launch %n, %x, %n, %n <"copy" work [[2, N, 8]] at<"f/%1" "f.psk":1:2[3, 4]>>
}
// CHECK:      const ptr [[P:p[0-9]+]] = {{\w+}} + {{\w+}};
// CHECK-NEXT: prefetch(ahead(ahead([[P]], {{\w+}}), {{\w+}}), 64);
// CHECK-NEXT: prefetch([[P]], 128);
