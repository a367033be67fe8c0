// RUN: presk-opt %s -p engine-layout-memory | filecheck %s --check-prefix=LAYOUT
// RUN: presk-opt %s -p engine-verify-pipelines,engine-allocate-store,engine-layout-memory,engine-encode | filecheck %s --check-prefix=WORDS
// RUN: sed 's/x = "int8"/x = "int4"/; s/softmax = "f32"/softmax = "f16"/' %S/../../../presk/chips/engine/KERNEL_FAMILIES.toml > %t.toml
// RUN: presk-opt %s -p 'engine-verify-pipelines{families="%t.toml"}' --verify-diagnostics | filecheck %s --check-prefix=UNDECLARED

engine.program build "channels=2 channel_lines=999 store_beats=12 rows=2 contexts=1 table_entries=8 max_ring_rows=4 fp='soft' attend_lanes=16 slow=1 latency=9" knobs 8 sequences 1 ctx 5 {
  %x = engine.embed values 0 tokens 9 : 32
  %up = engine.tensor int4 n 48 k 32 values 1
  %down = engine.tensor f32 n 9 k 32 values 2
  %table = engine.vector n 16 runs [3, 0, 1, 16] positions 5
  %block = engine.block f16 heads 1 width 16 window 3
  %y = engine.matvec set %up, %x : 48
  %key = engine.load %table : 16
  %value = engine.part %y beat 2 : 16
  engine.append %block, %key, %value
  %mixed = engine.attend %block, %x imm "0.5" : 32
  %scaled = engine.map mul %mixed, %key : 32
  %logits = engine.matvec set %down, %scaled : 9
  engine.output logits %logits vocab 9
}

// Three row groups on two channels take two rounds of one tile of 9 lines.
// LAYOUT:      ring_rows 3 base 82 regions 6 region 6
// LAYOUT:      %up = {{.*}} line 0
// LAYOUT-NEXT: %down = {{.*}} line 18
// LAYOUT-NEXT: %table = {{.*}} line 0
// LAYOUT-NEXT: %block = {{.*}} offset 0

// op, fn, dst, a, b, n, entry, imm, period
// WORDS:      slots [3, 2, 0, 3, 5, 1, 0, 2, 2, 1]
// WORDS:      %y = {{.*}} word [2, 0, 65536, 0, 0, 48, 0, 0, 0]
// WORDS-NEXT: %key = {{.*}} word [1, 0, 131072, 0, 0, 16, 0, 0, 0]
// WORDS:      engine.append {{.*}}word [5, 0, 0, 131072, 65538, 16, 0, 0, 0]
// WORDS-NEXT: %mixed = {{.*}} word [6, 0, 196608, 0, 0, 2, 0, 1056964608, 0]
// WORDS-NEXT: %scaled = {{.*}} word [3, 3, 196608, 196608, 131072, 32, 0, 0, 16]
// WORDS-NEXT: %logits = {{.*}} word [2, 0, 262144, 196608, 0, 9, 1, 0, 0]

// UNDECLARED: [E7008] `linear` of the family `matvec`: the point {w = int4, x = int8} is not instantiated
// UNDECLARED: [E7008] `attention` of the family `attention`, step `softmax`: f16 is declared, the job has f32
