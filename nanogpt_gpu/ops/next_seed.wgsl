fn compute(group: u32, thread: u32) {
  if (thread == 1) { counter[1] += 1; }
  seed[thread] = counter[thread];
}
