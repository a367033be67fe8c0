// RUN: presk-opt %s --split-input-file --verify-diagnostics -p 'presk-to-core{entry=f}' | filecheck %s

presk.module main "M" [] arity 1 {
}
// CHECK: the type parameters must be among the dimensions

// -----

presk.module main "M" [] arity 0 {
  presk.param "w" : !core.real<2> = zeros
  presk.param "w" : !core.real<3> = ones
}
// CHECK: a field is declared twice

// -----

presk.function main "f" []("x" %x: !core.real<>) {
  core.yield %x, %x
}
// CHECK: a function yields one value

// -----

presk.function main "f" []("x" %x: !presk.tuple<!core.real<>>) {
  %y = presk.project<1> %x : !core.real<>
  core.yield %y
}
// CHECK: the tuple has no item 1

// -----

presk.function main "f" []("x" %x: !core.real<2>) {
  %same = presk.lambda(%v: !core.real<2>) {
    core.yield %v
  }
  %slope = presk.grad %same : !presk.closure<!core.real<2>, !core.real<2>>
  core.yield %x
}
// CHECK: the function must take one value to a real scalar

// -----

presk.function main "f" []("x" %x: !core.real<>) {
  %y = presk.call<"g" []> %x : !core.real<>
  core.yield %y
}
// CHECK: there is no presk.function `g`

// -----

presk.function main "f" []("x" %x: !core.real<>) {
  %y = presk.call<"f" []> %x : !core.real<>
  core.yield %y
}
// CHECK: `f` calls itself

// -----

presk.config training "run" (model = "M")
// CHECK: the training block lacks `objective`
