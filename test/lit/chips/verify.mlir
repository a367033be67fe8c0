// RUN: presk-opt %s -p kernel-verify-pipelines --split-input-file --verify-diagnostics | filecheck %s

// The realization adds in f64, and so does the kernel.
kernel.function "total"(%task: i64, %worker: i64, %x: ptr, %y: ptr) {
  %a = kernel.load <0> %x : f64
  %b = kernel.load <8> %x : f64
  %sum = kernel.arith <add> %a, %b : f64
  kernel.store <0> %y, %sum
}
kernel.host "f" cpu "portable" {
  %x = kernel.buffer <input "x" real f64 [2]>
  %y = kernel.buffer <result "0" real f64 []>
  %one = kernel.constant <1> : i64
  kernel.launch %one, %x, %y <"total"> nodes [<nest sum sum <f64> from 2 out 3 f64 in [2 f64]>]
}
// CHECK: nodes [<nest sum sum <f64> from 2 out 3 f64 in [2 f64]>]

// -----

kernel.function "total"(%task: i64, %worker: i64, %x: ptr, %y: ptr) {
  %a = kernel.load <0> %x : f64
  %narrow = kernel.arith <convert> %a : f32
  %sum = kernel.arith <add> %narrow, %narrow : f32
  %wide = kernel.arith <convert> %sum : f64
  kernel.store <0> %y, %wide
}
kernel.host "f" cpu "portable" {
  %x = kernel.buffer <input "x" real f64 [2]>
  %y = kernel.buffer <result "0" real f64 []>
  %one = kernel.constant <1> : i64
  kernel.launch %one, %x, %y <"total"> nodes [<nest sum sum <f64> from 2 out 3 f64 in [2 f64]>]
}
// CHECK: [E7008] in `total`, `sum` of the family `reductions`, step `accumulate`: the kernel has f32, the realization f64

// -----

// Every difference is listed.
kernel.function "move"(%task: i64, %worker: i64, %x: ptr, %y: ptr) {
  %a = kernel.load <0> %x : f32
  kernel.store <0> %y, %a
}
kernel.host "f" cpu "portable" {
  %x = kernel.buffer <input "x" real f32 []>
  %y = kernel.buffer <result "0" real f32 []>
  %one = kernel.constant <1> : i64
  kernel.launch %one, %x, %y <"move"> nodes [<nest copy copy <f64> from 2 out 3 f64 in [2 f64]>]
  kernel.launch %one, %x, %y <"move">
}
// CHECK:      step `in`: the kernel has f32, the realization f64
// CHECK-NEXT: step `out`: the kernel has f32, the realization f64
// CHECK-NEXT: the kernel `move` is undeclared
