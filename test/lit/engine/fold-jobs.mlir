// RUN: presk-opt %s -p engine-fold-jobs --split-input-file --verify-diagnostics | filecheck %s

engine.program build "" knobs 12 sequences 1 ctx 4 {
  %x = engine.embed values 0 tokens 9 : 32
  %w = engine.tensor int8 n 32 k 32 values 1
  %unused = engine.map exp %x : 32
  %h = engine.map sqrt %x : 32
  %y = engine.matvec set %w, %h : 32
  %early = engine.map add %x, %y : 32
  %z = engine.matvec set %w, %early : 32
  %last = engine.map add %z, %x : 32
  %logits = engine.matvec set %w, %last : 32
  %best = engine.reduce greedy %logits : 2
  engine.output greedy %best vocab 32
}
// CHECK-NOT:  exp
// The first sum cannot overwrite %x, which is read again.
// CHECK:      %early = engine.map add %x, %y
// CHECK-NEXT: %last = engine.matvec add %w, %early, %x : 32
// CHECK-NEXT: %best = engine.matvec greedy %w, %last : 2

// -----

engine.program build "" knobs 12 sequences 1 ctx 4 {
  %x = engine.embed values 0 tokens 9 : 32
  %some = engine.part %x beat 0 : 8
  %y = engine.map add %x, %some : 32
  engine.output logits %y vocab 32
}
// CHECK: 8 values cannot repeat along 32
