// Sets the stored elements of each row, from column `first` on, to `bits`. A thread takes one word.
fn compute(group: u32, thread: u32) {
  let i = group * THREADS + thread;
  let per_word = {{ 2 if packed else 1 }}u;
  let first_word = p.first / per_word;
  let count = p.row_words - first_word;
  if (i >= p.rows * count) { return; }
  let word = first_word + i % count;
  let at = i / count * p.row_words + word;
  let kept = select(0, 0xffff, word * per_word < p.first);  // the low half is the row's last element
  words[at] = (words[at] & kept) | (bitcast<i32>(p.bits) & ~kept);
}
