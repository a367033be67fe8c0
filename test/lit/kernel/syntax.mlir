// RUN: presk-opt %s --split-input-file --verify-diagnostics | filecheck %s

kernel.function "total"(%task: i64, %worker: i64, %x: ptr, %n: i64) {
  %zero = kernel.constant <"0.0"> : f32x8
  %step = kernel.constant <32> : i64
  %sum = kernel.for %i below %n carry(%s = %zero) {
    %bytes = kernel.arith <mul> %i, %step : i64
    %p = kernel.offset %x, %bytes : ptr
    kernel.prefetch <512> %p
    %v = kernel.load <0> %p : f32x8
    %t = kernel.arith <fma> %v, %v, %s : f32x8
    kernel.yield %t
  }
  %first = kernel.shuffle <0> %sum : f32
  kernel.store <-4> %x, %first
}
kernel.host "f" cpu "avx2" {
  %n = kernel.dim "N" max 64
  %x = kernel.buffer <parameter "θ.w" real f32 [N, 8] order [1, 0] blocked 1 panel 8>
  %i = kernel.buffer <temporary "" idx i32 [N] below 2*N + 1 live [0, 0]>
  kernel.launch %n, %x, %n <"total" work [[2, N, 8]] at<"f/%1" "f.psk":1:2[3, 4]>>
}
// CHECK:      kernel.function "total"(%task: i64, %worker: i64, %x: ptr, %n: i64) {
// CHECK-NEXT:   %zero = kernel.constant <"0.0"> : f32x8
// CHECK:        %sum = kernel.for %i below %n carry(%s = %zero) {
// CHECK:          %t = kernel.arith <fma> %v, %v, %s : f32x8
// CHECK:        kernel.store <-4> %x, %first
// CHECK:      kernel.host "f" cpu "avx2" {
// CHECK-NEXT:   kernel.dim "N" max 64
// CHECK-NEXT:   kernel.buffer <parameter "θ.w" real f32 [N, 8] order [1, 0] blocked 1 panel 8>
// CHECK-NEXT:   kernel.buffer <temporary "" idx i32 [N] below 2*N + 1 live [0, 0]>
// CHECK-NEXT:   <"total" work {{.}}[2, N, 8]] at<"f/%1" "f.psk":1:2[3, 4]>>

// -----

kernel.function "mixed"(%task: i64, %worker: i64) {
  %a = kernel.constant <"1.0"> : f32
  %b = kernel.arith <add> %a, %task : f32
}
// CHECK: kernel.arith takes the name of an instruction, and operands of the types that it needs

// -----

kernel.function "carried"(%task: i64, %worker: i64) {
  %a = kernel.constant <"1.0"> : f32
  %b = kernel.for %i below %task carry(%s = %a) {
    kernel.yield %i
  }
}
// CHECK: a loop counts in i64, and yields the types that it carries

// -----

kernel.host "f" cpu "avx2" {
  %n = kernel.dim "N"
  kernel.launch %n <"absent">
}
// CHECK: there is no kernel `absent`
