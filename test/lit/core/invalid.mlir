// RUN: presk-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: the scalar table has no `cbrt`
core.function "f" [](input "x" %x: !core.real<2, 3>) {
  %y = core.map cbrt %x "ab->ab" : !core.real<2, 3>
  core.yield %y
}

// -----

// CHECK: core.map takes (real, real) to real
core.function "f" [](input "x" %x: !core.real<2, 3>, input "t" %t: !core.idx<4><2>) {
  %y = core.map add %x, %t "ab,a->ab" : !core.real<2, 3>
  core.yield %y
}

// -----

// CHECK: "ab->ab" is not for 2 operands
core.function "f" [](input "x" %x: !core.real<2, 3>) {
  %y = core.map add %x, %x "ab->ab" : !core.real<2, 3>
  core.yield %y
}

// -----

// CHECK: does not fit "ba"
core.function "f" [](input "x" %x: !core.real<2, 3>) {
  %y = core.map add %x, %x "ab,ba->ab" : !core.real<2, 3>
  core.yield %y
}

// -----

// CHECK: core.map cannot act on "b"
core.function "f" [](input "x" %x: !core.real<2, 3>) {
  %y = core.map exp %x "ab->a" : !core.real<2>
  core.yield %y
}

// -----

// CHECK: repeats a label
core.function "f" [](input "x" %x: !core.real<2, 3>) {
  %y = core.broadcast %x "ab->aab" : !core.real<2, 2, 3>
  core.yield %y
}

// -----

// CHECK: holds a label that is no letter
core.function "f" [](input "x" %x: !core.real<2, 3>) {
  %y = core.broadcast %x "a1->a1" : !core.real<2, 3>
  core.yield %y
}

// -----

// CHECK: the dimension N is not declared
core.function "f" [](input "x" %x: !core.real<2, 3>) {
  %y = core.broadcast %x "ab->abc" : !core.real<2, 3, N>
  core.yield %y
}

// -----

// CHECK: core.real takes indices or a mask
core.function "f" [](input "x" %x: !core.real<2, 3>) {
  %y = core.real %x "ab->ab" : !core.real<2, 3>
  core.yield %y
}

// -----

// CHECK: a slice has at most one new axis
core.function "f" [](input "x" %x: !core.real<2, 3>) {
  %y = core.slice %x "ab->acd" start<0> : !core.real<2, 1, 1>
  core.yield %y
}

// -----

// CHECK: 3 and 3 do not add up to 7
core.function "f" [](input "x" %x: !core.real<2, 3>) {
  %y = core.concat %x, %x "ai,aj->ak" : !core.real<2, 7>
  core.yield %y
}

// -----

// CHECK: 6 elements cannot become 5
core.function "f" [](input "x" %x: !core.real<2, 3>) {
  %y = core.reshape %x "ab->c" : !core.real<5>
  core.yield %y
}

// -----

// CHECK: a reshape splits one axis or merges into one
core.function "f" [](input "x" %x: !core.real<2, 3>) {
  %y = core.reshape %x "ab->cd" : !core.real<3, 2>
  core.yield %y
}

// -----

// CHECK: indices below 4 do not address an axis of 3
core.function "f" [](input "x" %x: !core.real<2, 3>, input "t" %t: !core.idx<4><2>) {
  %y = core.gather %x, %t "av,a->a" : !core.real<2>
  core.yield %y
}

// -----

// CHECK: indices below 2 do not address an axis of 3
core.function "f" [](input "x" %x: !core.real<2, 3>) {
  %y = core.argmax %x "ab->a" : !core.idx<2><2>
  core.yield %y
}

// -----

// CHECK: both factors must have the summed label "b"
core.function "f" [](input "x" %x: !core.real<2, 3>) {
  %y = core.contract %x, %x "ab,ac->a" : !core.real<2>
  core.yield %y
}

// -----

// CHECK: a softmax keeps the order of its axes
core.function "f" [](input "x" %x: !core.real<2, 3>) {
  %y = core.softmax %x "ab->ca" : !core.real<3, 2>
  core.yield %y
}

// -----

// CHECK: a softmax keeps the length of its axis
core.function "f" [](input "x" %x: !core.real<2, 3>) {
  %y = core.softmax %x "ab->ac" : !core.real<2, 4>
  core.yield %y
}

// -----

// CHECK: the stacked operands must be (!core.real<3, 3>)
core.function "f" [](input "x" %x: !core.real<2, 3>) {
  %y = core.fold 3 layer(%l = %x) {
    core.yield %l
  }
  core.yield %y
}

// -----

// CHECK: the next carried values must be (!core.real<2, 3>)
core.function "f" [](input "x" %x: !core.real<2, 3>, input "t" %t: !core.idx<4><2>) {
  %y = core.fold 3 carry(%c = %x) {
    core.yield %t
  }
  core.yield %y
}

// -----

// CHECK: the body's result must be (!core.real<>)
core.function "f" [](input "x" %x: !core.real<2, 3>) {
  %y = core.gradient wrt(%v = %x) {
    core.yield %v
  }
  core.yield %y
}

// -----

// CHECK: the point must be (!core.real<2>)
core.function "f" [](input "x" %x: !core.real<2, 3>, input "t" %t: !core.idx<4><2>) {
  %y = core.gradient wrt(%v = %t) {
    core.yield %v
  }
  core.yield %y
}

// -----

// CHECK: the last results must be (!core.real<2, 3>)
core.function "f" [](state "x" %x: !core.real<2, 3>) {
  %y = core.sum %x "ab->a" : !core.real<2>
  core.yield %y
}

// -----

// CHECK: Core holds closed tensors only
core.function "f" [](input "x" %x: !core.real<..., 3>) {
  %y = core.map exp %x "...a->...a" : !core.real<..., 3>
  core.yield %y
}
