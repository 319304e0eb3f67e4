// A workgroup owns a row of the table, or several that are p.owners apart. It marks their tokens, one bit each, and
// then adds their gradients in order. No float atomics are needed, so the result is repeatable.
var<workgroup> marks: array<u32, THREADS>;
var<workgroup> marked_threads: array<atomic<u32>, THREADS / 32>;

fn compute(group: u32, thread: u32) {
  let quad = group % p.strips * THREADS + thread;
  let entry = group / p.strips % p.owners;
  let piece = group / p.strips / p.owners;
  let start = piece * p.piece_quads;
  let end = min(start + p.piece_quads, p.id_quads);
  let id_stride = padded(p.id_width);

{% for row in range(share) %}
  var sum{{ row }} = vec4f();
{% endfor %}
  for (var first = start; first < end; first += 8 * THREADS) {
    var mine = 0u;
{% for i in range(8) %}
    if (first + {{ i }} * THREADS + thread < end) {
      let rows = vec4u(load_ids(first + {{ i }} * THREADS + thread)) - p.first;
      let hits = ({{ "rows & vec4u(p.owners - 1)" if share > 1 else "rows" }}) == vec4u(entry);
      mine |= dot(vec4u(hits), vec4u(1, 2, 4, 8)) << {{ 4 * i }};
    }
{% endfor %}
    if (thread < THREADS / 32) { atomicStore(&marked_threads[thread], 0u); }
    marks[thread] = mine;
    workgroupBarrier();
    if (mine != 0) { atomicOr(&marked_threads[thread / 32], 1u << (thread % 32)); }
    workgroupBarrier();

    for (var word = 0u; word < THREADS / 32; word++) {
      for (var owners = atomicLoad(&marked_threads[word]); owners != 0; owners &= owners - 1) {
        let owner = word * 32 + firstTrailingBit(owners);
        for (var bits = marks[owner]; bits != 0; bits &= bits - 1) {
          let bit = firstTrailingBit(bits);
          let at = 4 * (first + bit / 4 * THREADS + owner) + bit % 4;
          if (at % id_stride < p.id_width && quad < p.row_quads) {
            let value = load_dy((at / id_stride * p.id_width + at % id_stride) * p.row_quads + quad);
{% for row in range(share) %}
            {{ "if (u32(element_ids(at)) == p.first + entry + %d * p.owners)" % row if share > 1 }} { sum{{ row }} += value; }
{% endfor %}
          }
        }
      }
    }
    workgroupBarrier();
  }
{% for row in range(share) %}
  if (quad < p.row_quads && entry + {{ row }} * p.owners < p.entries) {
    let to = (piece * p.entries + entry + {{ row }} * p.owners) * p.row_quads + quad;
    store_out(to, sum{{ row }}{{ " + load_addend(to)" if addend }});
  }
{% endfor %}
}
