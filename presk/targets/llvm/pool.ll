; The thread pool. presk/runtime/threads.py allocates it; each field has its own 128 bytes.
;
;     0  workers (the caller is worker 0); 8 the profile's counters, or null; 16 running; 24 stop;
;    32  cancelled: every task that has not begun is skipped
;   128  the kernel; 136 its arguments; 144 set when a launch is shared out
;   256  tasks that are not finished
;   384  for each worker, its share of the tasks: first | end << 32
;
; A worker takes tasks from the front of its share, then from the back of the others'. So the
; caller finishes a launch alone if it must, and a slow worker holds up one task at most.

declare i32 @sched_yield()
declare i64 @llvm.readcyclecounter()
declare void @llvm.x86.sse2.pause()

; Waits a moment. After a while it offers the core to other threads.
define internal void @presk_pause(i64 %spins) nounwind {
  call void @llvm.x86.sse2.pause()
  %low = and i64 %spins, 1023
  %due = icmp eq i64 %low, 1023
  br i1 %due, label %yield, label %done
yield:
  %ignored = call i32 @sched_yield()
  br label %done
done:
  ret void
}

define internal ptr @presk_share(ptr %pool, i64 %worker) nounwind {
  %offset = shl i64 %worker, 7
  %shares = getelementptr i8, ptr %pool, i64 384
  %share = getelementptr i8, ptr %shares, i64 %offset
  ret ptr %share
}

define internal void @presk_task(ptr %pool, ptr %kernel, ptr %arguments, i64 %task, i64 %worker) nounwind {
  %cancelled.at = getelementptr i8, ptr %pool, i64 32
  %cancelled = load atomic i64, ptr %cancelled.at acquire, align 8
  %wanted = icmp eq i64 %cancelled, 0
  br i1 %wanted, label %run, label %skip
run:
  tail call void %kernel(ptr %arguments, i64 %task, i64 %worker)
  ret void
skip:
  ret void
}

; Runs tasks until no share has any.
define internal void @presk_drain(ptr %pool, i64 %worker) nounwind {
entry:
  %workers = load i64, ptr %pool
  %kernel.at = getelementptr i8, ptr %pool, i64 128
  %arguments.at = getelementptr i8, ptr %pool, i64 136
  br label %visit
visit:
  %victim = phi i64 [%worker, %entry], [%wrapped, %next]
  %done.before = phi i64 [0, %entry], [%done, %next]
  %share = call ptr @presk_share(ptr %pool, i64 %victim)
  %own = icmp eq i64 %victim, %worker
  %change = select i1 %own, i64 1, i64 -4294967296
  br label %look
look:
  %done = phi i64 [%done.before, %visit], [%done, %take], [%done.more, %run]
  %seen = load atomic i64, ptr %share acquire, align 8
  %first = and i64 %seen, 4294967295
  %end = lshr i64 %seen, 32
  %any = icmp ult i64 %first, %end
  br i1 %any, label %take, label %next
take:
  %left = add i64 %seen, %change
  %swap = cmpxchg ptr %share, i64 %seen, i64 %left acq_rel acquire
  %won = extractvalue { i64, i1 } %swap, 1
  br i1 %won, label %run, label %look
run:
  ; The launch cannot end while this task is open, so these are still its own.
  %kernel = load ptr, ptr %kernel.at
  %arguments = load ptr, ptr %arguments.at
  %last = sub i64 %end, 1
  %task = select i1 %own, i64 %first, i64 %last
  call void @presk_task(ptr %pool, ptr %kernel, ptr %arguments, i64 %task, i64 %worker)
  %done.more = add i64 %done, 1
  br label %look
next:
  %following = add i64 %victim, 1
  %past = icmp eq i64 %following, %workers
  %wrapped = select i1 %past, i64 0, i64 %following
  %round = icmp eq i64 %wrapped, %worker
  br i1 %round, label %report, label %visit
report:
  %open.at = getelementptr i8, ptr %pool, i64 256
  %open = atomicrmw sub ptr %open.at, i64 %done acq_rel
  ret void
}

define internal void @presk_spread(ptr %pool, ptr %kernel, ptr %arguments, i64 %tasks) nounwind {
entry:
  %workers = load i64, ptr %pool
  %few = icmp ult i64 %tasks, %workers
  %sharing = select i1 %few, i64 %tasks, i64 %workers
  %kernel.at = getelementptr i8, ptr %pool, i64 128
  %arguments.at = getelementptr i8, ptr %pool, i64 136
  %open.at = getelementptr i8, ptr %pool, i64 256
  %shared.at = getelementptr i8, ptr %pool, i64 144
  store i64 1, ptr %shared.at
  store ptr %kernel, ptr %kernel.at
  store ptr %arguments, ptr %arguments.at
  store atomic i64 %tasks, ptr %open.at release, align 8
  br label %deal
deal:
  %count = phi i64 [%sharing, %entry], [%worker, %deal]
  %end = phi i64 [%tasks, %entry], [%first, %deal]
  %worker = sub i64 %count, 1
  ; Rounded up, since the caller starts first.
  %scaled = mul i64 %worker, %tasks
  %lifted = add i64 %scaled, %sharing
  %rounded = sub i64 %lifted, 1
  %first = udiv i64 %rounded, %sharing
  %high = shl i64 %end, 32
  %both = or i64 %high, %first
  %share = call ptr @presk_share(ptr %pool, i64 %worker)
  store atomic i64 %both, ptr %share release, align 8
  %dealt = icmp eq i64 %worker, 0
  br i1 %dealt, label %work, label %deal
work:
  call void @presk_drain(ptr %pool, i64 0)
  br label %wait
wait:
  %spins = phi i64 [0, %work], [%spins.more, %again]
  %open = load atomic i64, ptr %open.at acquire, align 8
  %finished = icmp eq i64 %open, 0
  br i1 %finished, label %done, label %again
again:
  call void @presk_pause(i64 %spins)
  %spins.more = add i64 %spins, 1
  br label %wait
done:
  ret void
}

define internal void @presk_tasks(ptr %pool, ptr %kernel, ptr %arguments, i64 %tasks) nounwind {
entry:
  %workers = load i64, ptr %pool
  %helpers = icmp sgt i64 %workers, 1
  ; A share holds 32 bits of a task's number.
  %beyond.two = sub i64 %tasks, 2
  %several = icmp ult i64 %beyond.two, 4294967294
  %parallel = and i1 %helpers, %several
  br i1 %parallel, label %spread, label %alone
spread:
  call void @presk_spread(ptr %pool, ptr %kernel, ptr %arguments, i64 %tasks)
  ret void
alone:
  %task = phi i64 [0, %entry], [%following, %run]
  %more = icmp slt i64 %task, %tasks
  br i1 %more, label %run, label %done
run:
  call void @presk_task(ptr %pool, ptr %kernel, ptr %arguments, i64 %task, i64 0)
  %following = add i64 %task, 1
  br label %alone
done:
  ret void
}

; When profiling, counts the cycles and the calls of launch number %launch.
define internal void @presk_launch(ptr %pool, ptr %kernel, ptr %arguments, i64 %tasks, i64 %launch) nounwind {
  %counters.at = getelementptr i8, ptr %pool, i64 8
  %counters = load ptr, ptr %counters.at
  %plain = icmp eq ptr %counters, null
  br i1 %plain, label %untimed, label %timed
untimed:
  call void @presk_tasks(ptr %pool, ptr %kernel, ptr %arguments, i64 %tasks)
  ret void
timed:
  %before = call i64 @llvm.readcyclecounter()
  call void @presk_tasks(ptr %pool, ptr %kernel, ptr %arguments, i64 %tasks)
  %after = call i64 @llvm.readcyclecounter()
  %cycles = sub i64 %after, %before
  %cycles.at = getelementptr [2 x i64], ptr %counters, i64 %launch, i64 0
  %calls.at = getelementptr [2 x i64], ptr %counters, i64 %launch, i64 1
  %cycles.old = atomicrmw add ptr %cycles.at, i64 %cycles monotonic
  %calls.old = atomicrmw add ptr %calls.at, i64 1 monotonic
  ret void
}

; A worker's life. It returns when it is told to stop, or has been idle between runs for a while.
define void @presk_work(ptr %pool, i64 %worker) nounwind {
entry:
  %share = call ptr @presk_share(ptr %pool, i64 %worker)
  %running.at = getelementptr i8, ptr %pool, i64 16
  %stop.at = getelementptr i8, ptr %pool, i64 24
  br label %look
look:
  %spins = phi i64 [0, %entry], [0, %work], [%spins.more, %idle], [0, %tired]
  %seen = load atomic i64, ptr %share acquire, align 8
  %first = and i64 %seen, 4294967295
  %end = lshr i64 %seen, 32
  %any = icmp ult i64 %first, %end
  br i1 %any, label %work, label %idle
work:
  call void @presk_drain(ptr %pool, i64 %worker)
  br label %look
idle:
  call void @presk_pause(i64 %spins)
  %spins.more = add i64 %spins, 1
  %patient = icmp ult i64 %spins, 100000
  br i1 %patient, label %look, label %tired
tired:
  %running = load atomic i64, ptr %running.at acquire, align 8
  %stop = load atomic i64, ptr %stop.at acquire, align 8
  %needed = icmp ugt i64 %running, %stop
  br i1 %needed, label %look, label %leave
leave:
  ret void
}
