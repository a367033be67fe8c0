// RUN: presk-opt %s -p kernel-share | filecheck %s

kernel.function "a"(%task: i64, %worker: i64, %x: ptr) {
  kernel.store <0> %x, %task
}
kernel.function "same"(%t: i64, %w: i64, %y: ptr) {
  kernel.store <0> %y, %t
}
kernel.function "operand"(%task: i64, %worker: i64, %x: ptr) {
  kernel.store <0> %x, %worker
}
kernel.function "immediate"(%task: i64, %worker: i64, %x: ptr) {
  kernel.store <8> %x, %task
}
kernel.host "f" cpu "portable" {
  %n = kernel.dim "N"
  %x = kernel.buffer <result "0" idx i32 [4]>
  kernel.launch %n, %x <"a">
  kernel.launch %n, %x <"same" at<"f/%1" "f.psk":1:2[3, 4]>>
  kernel.launch %n, %x <"operand">
  kernel.launch %n, %x <"immediate">
}
// CHECK:      kernel.function "a"
// CHECK-NOT:  "same"
// CHECK:      kernel.function "operand"
// CHECK:      kernel.function "immediate"
// CHECK:      <"a">
// CHECK-NEXT: <"a" at<"f/%1"
// CHECK-NEXT: <"operand">
// CHECK-NEXT: <"immediate">
