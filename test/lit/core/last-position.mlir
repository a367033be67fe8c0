// RUN: presk-opt %s -p core-last-position --split-input-file | filecheck %s
// RUN: presk-opt %s -p 'core-last-position{axis=0}' --split-input-file | filecheck %s --check-prefix=CUT

core.function "read_once" [T](input "x" %x: !core.real<T, 2>, parameter "w" %w: !core.real<2, 9>) {
  %h = core.map tanh %x "ab->ab" : !core.real<T, 2>
  %all = core.contract %h, %w "ab,bc->ac" : !core.real<T, 9>
  %mapped = core.map exp %all "ab->ab" : !core.real<T, 9>
  %last = core.slice %mapped "ab->b" start<T - 1> : !core.real<9>
  core.yield %last
}
// CHECK-LABEL: core.function "read_once"
// CHECK: %[[ROW:.*]] = core.slice %h "ab->cb" start<T - 1> : !core.real<1, 2>
// CHECK-NEXT: %all = core.contract %[[ROW]], %w "ab,bc->ac" : !core.real<1, 9>
// CHECK-NEXT: %mapped = core.map exp %all "ab->ab" : !core.real<1, 9>
// CHECK-NEXT: %last = core.slice %mapped "ab->b" start<0>

// -----

core.function "read_twice" [T](input "x" %x: !core.real<T, 2>, parameter "w" %w: !core.real<2, 9>) {
  %h = core.map tanh %x "ab->ab" : !core.real<T, 2>
  %all = core.contract %h, %w "ab,bc->ac" : !core.real<T, 9>
  %last = core.slice %all "ab->b" start<T - 1> : !core.real<9>
  core.yield %last, %all
}
// CHECK-LABEL: core.function "read_twice"
// CHECK: %all = core.contract %h, %w "ab,bc->ac" : !core.real<T, 9>

// -----

core.function "whole" [T](input "x" %x: !core.real<T, 2>, parameter "w" %w: !core.real<2, 9>) {
  %h = core.map tanh %x "ab->ab" : !core.real<T, 2>
  %all = core.contract %h, %w "ab,bc->ac" : !core.real<T, 9>
  core.yield %all
}
// CUT-LABEL: core.function "whole"
// CUT: core.slice %h "ab->cb" start<T - 1>
// CUT-NEXT: core.contract {{.*}} : !core.real<1, 9>
