// RUN: presk-opt %s -p kernel-watch | presk-opt | filecheck %s

kernel.function "copy"(%task: i64, %worker: i64, %from: ptr, %to: ptr) {
  kernel.for %i below %task {
    %x = kernel.load <0> %from : f32x16
    kernel.store <0> %to, %x
    kernel.yield
  }
}
kernel.host "f" cpu "avx2" {
  %n = kernel.dim "N"
  %x = kernel.buffer <input "x" real f32 [16]>
  %between = kernel.buffer <temporary "" real f32 [16]>
  %y = kernel.buffer <result "0" real f32 [16]>
  kernel.launch %n, %x, %between <"copy">
  kernel.launch %n, %between, %y <"copy">
}
// What stores a temporary stays as it was.
// CHECK:      kernel.function "copy"(
// CHECK-NOT:  kernel.arith

// CHECK:      kernel.function "copy.1"({{.*}}%to: ptr, [[FLAG:%\w+]]: ptr)
// CHECK:        kernel.for %i below %task carry([[TOTAL:%\w+]] =
// CHECK:          kernel.store <0> %to, %x
// CHECK:          [[NEXT:%\w+]] = kernel.arith <add> [[TOTAL]], %{{\w+}} : f32x8
// CHECK-NEXT:     kernel.yield [[NEXT]]
// CHECK:        kernel.store <0> [[FLAG]]

// CHECK:      [[SUSPECT:%\w+]] = kernel.buffer <check "$suspect"
// CHECK-NEXT: kernel.launch %n, %x, %between <"copy">
// CHECK-NEXT: kernel.launch %n, %between, %y, [[SUSPECT]] <"copy.1">
