{# What stands between the prelude and a user's own program. #}
{% for name, value in constants.items() if name != "threads" %}
const {{ name }} = {{ value | lower }};
{% endfor %}
{% for t in bindings if t.access == "element" %}
{% set element = "i32" if t.format == "i32" else "f32" %}
{% set word = ("atomic<u32>" if t.writable else "u32") if t.packed else element %}
{% set outside = "row >= p.%s_rows || column >= p.%s_width" % (t.name, t.name) %}
{% set index = "row * padded(p.%s_width) + column" % t.name %}

@group(0) @binding({{ loop.index }}) var<storage, {{ "read_write" if t.writable else "read" }}> {{ t.name }}_data: array<{{ word }}>;

fn get_{{ t.name }}(row: u32, column: u32) -> {{ element }} {
  if ({{ outside }}) { return 0; }
  let i = {{ index }};
{% if t.packed %}
  let pair = unpack2x16float({{ ("atomicLoad(&%s_data[i / 2])" if t.writable else "%s_data[i / 2]") % t.name }});
  return select(pair.x, pair.y, i % 2 == 1);
{% else %}
  return {{ t.name }}_data[i];
{% endif %}
}
{% if t.writable %}

fn set_{{ t.name }}(row: u32, column: u32, value: {{ element }}) {
  if ({{ outside }}) { return; }
  let i = {{ index }};
{% if t.packed %}
  // Another thread may be writing the word's other half.
  let shift = 16 * (i % 2);
  atomicAnd(&{{ t.name }}_data[i / 2], ~(0xffffu << shift));
  atomicOr(&{{ t.name }}_data[i / 2], pack_quad(vec4f(value, 0, 0, 0)).x << shift);
{% else %}
  {{ t.name }}_data[i] = value;
{% endif %}
}
{% endif %}
{% endfor %}

// WGSL promises that workgroup memory starts as zero, but the matrix kernels' device is told not to see to it.
fn clear_and_compute(group: u32, thread: u32) {
{% for name, lengths, kind in variables %}
{% set place %}{{ name }}{% for _ in lengths %}[at{{ loop.index }}]{% endfor %}{% endset %}
{% for length in lengths %}
  for (var at{{ loop.index }} = {{ "thread" if loop.first else "0u" }}; at{{ loop.index }} < u32({{ length }}); at{{ loop.index }} += {{ "THREADS" if loop.first else "1" }}) {
{% else %}
  if (thread == 0) {
{% endfor %}
    {{ "atomicStore(&%s, 0);" % place if kind.startswith("atomic") else "%s = %s();" % (place, kind) }}
  {{ "}" * (lengths | length or 1) }}
{% endfor %}
{% if variables %}
  workgroupBarrier();
{% endif %}
  compute(group, thread);
}
{{ text }}
