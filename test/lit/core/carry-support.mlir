// RUN: presk-opt %s -p core-carry-support | filecheck %s
// RUN: presk-opt %s -p core-carry-support,core-carry-support | filecheck %s
// RUN: presk-opt %s -p core-decompose,core-carry-support | filecheck %s

core.function "f" [](
    input "x" %x: !core.real<2, 3>, input "m" %mask: !core.mask<2, 3>, input "v" %v: !core.real<3, 4>) {
  %p = core.softmax %x, %mask "ts,ts->tu" : !core.real<2, 3>

  %mixed = core.contract %p, %v "ts,sd->td" : !core.real<2, 4> at<"f/%3" "f.psk":2:1[9, 12]>
  // CHECK: %mixed = core.contract %p, %v, %mask "ts,sd,ts->td" : !core.real<2, 4> at<"f/%3"

  // Zeros stay zeros through a product and a transposition.
  %scaled = core.map mul %x, %p "ts,ts->ts" : !core.real<2, 3>
  %turned = core.broadcast %scaled "ts->st" : !core.real<3, 2>
  %rows = core.sum %turned "ab->b" : !core.real<2>
  // CHECK: %rows = core.sum %turned, %mask "ab,ba->b"

  // They do not through a sum with another value, an exponential, or as a divisor.
  %moved = core.map add %p, %x "ts,ts->ts" : !core.real<2, 3>
  %raised = core.map exp %p "ts->ts" : !core.real<2, 3>
  %inverse = core.map div %x, %p "ts,ts->ts" : !core.real<2, 3>
  %first = core.contract %moved, %v "ts,sd->td" : !core.real<2, 4>
  %second = core.sum %raised "ts->t" : !core.real<2>
  %third = core.sum %inverse "ts->t" : !core.real<2>
  // CHECK: %first = core.contract %moved, %v "ts,sd->td"
  // CHECK-NEXT: %second = core.sum %raised "ts->t"
  // CHECK-NEXT: %third = core.sum %inverse "ts->t"

  // A difference keeps a mask that both sides have.
  %bent = core.map tanh %p "ts->ts" : !core.real<2, 3>
  %gap = core.map sub %p, %bent "ts,ts->ts" : !core.real<2, 3>
  %fourth = core.sum %gap "ts->t" : !core.real<2>
  // CHECK: %fourth = core.sum %gap, %mask "ts,ts->t"
  core.yield %mixed, %rows, %first, %second, %third, %fourth
}
