// RUN: presk-opt %s -p engine-allocate-store --split-input-file --verify-diagnostics | filecheck %s

engine.program build "channels=2 channel_lines=999 store_beats=12 rows=2 contexts=1 table_entries=8 max_ring_rows=4 fp='soft' attend_lanes=16 slow=1 latency=9" knobs 12 sequences 2 ctx 4 {
  %x = engine.embed values 0 tokens 9 : 32
  %a = engine.map exp %x : 32
  %b = engine.map add %a, %x : 32
  %high = engine.part %b beat 1 : 16
  %sum = engine.reduce sum %b : 1
  %both = engine.join %high, %sum : 17
  %y = engine.map swap %b distance 1 : 32
  engine.output logits %y vocab 32
}
// Two rows of two beats each. %a cannot overwrite %x, but %b overwrites %a.
// CHECK:      store 8
// CHECK-NEXT: %x = engine.embed {{.*}}place [0, 2, 0]
// CHECK-NEXT: %a = {{.*}} place [4, 2, 0]
// CHECK-NEXT: %b = {{.*}} place [4, 2, 0]
// CHECK-NEXT: %high = {{.*}} place [4, 2, 1]
// A join takes the beats that %x has left. A job writes its part there; any other part is copied.
// CHECK-NEXT: %sum = {{.*}} place [0, 2, 1]
// CHECK-NEXT: engine.map copy %high place [0, 2, 0]
// A swap never works in place.
// CHECK:      %y = {{.*}} place [0, 2, 0]

// -----

engine.program build "channels=2 channel_lines=999 store_beats=12 rows=2 contexts=1 table_entries=8 max_ring_rows=4 fp='soft' attend_lanes=16 slow=1 latency=9" knobs 12 sequences 2 ctx 4 {
  %x = engine.embed values 0 tokens 9 : 100
  %y = engine.map exp %x : 100
  engine.output logits %y vocab 100
}
// CHECK: the program needs 14 store beats, and the build has 12
