// RUN: presk-opt %s | presk-opt | filecheck %s
// RUN: presk-opt %s --print-op-generic | presk-opt | filecheck %s

presk.module main "Scale" [N, T max 8] arity 1 at<"Scale" "θ.psk":1:1[0, 6]> {
  presk.param "g" : !core.real<N> = normal(1.0e-05)
}
// CHECK: presk.module main "Scale" [N, T max 8] arity 1 at<"Scale" "θ.psk":1:1[0, 6]> {
// CHECK-NEXT: presk.param "g" : !core.real<N> = normal(1.0e-05)
presk.module imported "Empty#1" [] arity 0 {
}
// CHECK: presk.module imported "Empty#1" [] arity 0
presk.module main "Net" [] arity 0 {
  presk.use "layers" : !presk.params<stack(3, "Scale"[2])>
  presk.use "both" : !presk.params<compose("Scale"[2], "Empty#1"[])>
}
// CHECK: presk.use "layers" : !presk.params<stack(3, "Scale"[2])>
// CHECK-NEXT: presk.use "both" : !presk.params<compose("Scale"[2], "Empty#1"[])>

presk.function main "Scale.apply" [N]("θ" %p: !presk.params<"Scale"[N]>, "x" %x: !core.real<..., N>) {
  %g = presk.field<"g"> %p : !core.real<N>
  %y = core.map mul %x, %g "...a,a->...a" : !core.real<..., N>
  core.yield %y
}
// CHECK: %g = presk.field<"g"> %p : !core.real<N>

presk.function main "Net.apply" [](
    "θ" %p: !presk.params<"Net"[]>, "k" %k: !core.key<>, "x" %x: !core.real<..., c: 2>,
    "rate" %rate: !presk.number<f64> = -0.5) {
  %layers = presk.field<"layers"> %p : !presk.params<stack(3, "Scale"[2])>
  %y = presk.stack_call<"Scale.apply" [N = 2] ...<...>> %layers, %x : !core.real<..., c: 2>
  %two = presk.literal<2.0> : !presk.number<f64>
  %half = presk.arithmetic<"div"> %rate, %two : !presk.number<f64>
  %r = presk.inject %half : !core.real<>
  %kept = presk.dropout %r, %k, %y : !core.real<..., c: 2>
  %f = presk.lambda(%v: !core.real<..., c: 2>) {
    %s = core.sum %v "...a->" : !core.real<>
    core.yield %s
  }
  %df = presk.grad %f : !presk.closure<!core.real<..., c: 2>, !core.real<..., c: 2>>
  %slope = presk.apply %df, %kept : !core.real<..., c: 2>
  %pair = presk.tuple %slope, %half : !presk.tuple<!core.real<..., c: 2>, !presk.number<f64>>
  %first = presk.project<0> %pair : !core.real<..., c: 2>
  core.yield %first
}
// CHECK: "rate" %rate: !presk.number<f64> = -0.5) {
// CHECK: %y = presk.stack_call<"Scale.apply" [N = 2] ...<...>> %layers, %x
// CHECK-NEXT: %two = presk.literal<2.0> : !presk.number<f64>
// CHECK-NEXT: %half = presk.arithmetic<"div"> %rate, %two
// CHECK: %f = presk.lambda(%v: !core.real<..., c: 2>) {
// CHECK: %first = presk.project<0> %pair

presk.config inference "serve" (model = "Net", weights = "résumé", shape = (1, 2.5, true, -inf))
// CHECK: presk.config inference "serve" (model = "Net", weights = "résumé", shape = (1, 2.5, true, -inf))
