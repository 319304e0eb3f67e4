{# What stands before every kernel: its parameters, an accessor for each tensor, and the entry point. #}
{% if unit %}
enable f16;
enable subgroups;
enable chromium_experimental_subgroup_matrix;
diagnostic(off, chromium.subgroup_matrix_uniformity);
{% endif %}

const THREADS = {{ threads }}u;
const LOWEST = -0x1.fffffep+127f;  // stands in for minus infinity, which WGSL cannot spell
const QUAD = vec4u(0, 1, 2, 3);
alias Octet = mat2x4f;

struct Params {
  groups: u32,
  grid_width: u32,
{% for name, kind in params.items() %}
  {{ name }}: {{ kind }},
{% endfor %}
}
@group(0) @binding(0) var<uniform> p: Params;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
{% set sliced = "first_group" in params %}
  let group = id.y * p.grid_width + id.x{{ " + p.first_group" if sliced }};
  // The remainder changes nothing, but it proves a range, so the compiler drops bounds checks.
  if (group < p.{{ "end_group" if sliced else "groups" }}) { compute(group, thread % THREADS); }
}

// Rows are stored in whole octets. The elements that fill the last one are zero.
fn padded(width: u32) -> u32 { return (width + 7) / 8 * 8; }
fn stored_index(index: u32, width: u32) -> u32 { return index / width * padded(width) + index % width; }
fn within(quad: u32, width: u32) -> vec4<bool> { return 4 * quad + QUAD < vec4u(width); }

fn total(v: vec4f) -> f32 { return (v.x + v.y) + (v.z + v.w); }
fn largest(v: vec4f) -> f32 { return max(max(v.x, v.y), max(v.z, v.w)); }

fn unpack_quad(words: vec2u) -> vec4f { return vec4f(unpack2x16float(words.x), unpack2x16float(words.y)); }
fn unpack_octet(words: vec4u) -> Octet { return Octet(unpack_quad(words.xy), unpack_quad(words.zw)); }

fn pack_quad(v: vec4f) -> vec2u {
  let words = vec2u(pack2x16float(v.xy), pack2x16float(v.zw));
{% if packs_overflow %}
  return words;
{% else %}
  // WGSL leaves packing past 65,504 undefined. A driver that saturates would hide an overflow from
  // the loss scale, so infinities and NaNs get their bits here.
  let bits = bitcast<vec4u>(v);
  let magnitude = bits & vec4u(0x7fffffff);
  let special = select(vec4u(0x7c00), vec4u(0x7e00), magnitude > vec4u(0x7f800000)) | ((bits >> vec4u(16)) & vec4u(0x8000));
  let ordinary = (words.xxyy >> vec4u(0, 16, 0, 16)) & vec4u(0xffff);
  let halves = select(ordinary, special, magnitude >= vec4u(0x477ff000));
  return halves.xz | (halves.yw << vec2u(16));
{% endif %}
}
fn pack_octet(v: Octet) -> vec4u { return vec4u(pack_quad(v[0]), pack_quad(v[1])); }
{% for t in bindings %}
{% set slot = "@group(0) @binding(%d)" % loop.index %}
{% set storage = slot ~ " var<storage, " ~ ("read_write" if t.writable else "read") ~ ">" %}
{% set element = "i32" if t.format == "i32" else "f32" %}
{% set data = t.name ~ "_data" %}

{% if t.access == "uniform" %}
{{ slot }} var<uniform> {{ t.name }}: vec4<{{ element }}>;
{% elif t.access == "scalar" %}
{{ storage }} {{ t.name }}: array<{{ element }}>;
{% elif t.access == "quad" and t.packed %}
{{ storage }} {{ data }}: array<vec2u>;
fn load_{{ t.name }}(i: u32) -> vec4f { return unpack_quad({{ data }}[i]); }
fn element_{{ t.name }}(i: u32) -> f32 { return unpack2x16float({{ data }}[i / 4][i / 2 % 2])[i % 2]; }
{% if t.writable %}
fn store_{{ t.name }}(i: u32, v: vec4f) { {{ data }}[i] = pack_quad(v); }
{% endif %}
{% elif t.access == "quad" %}
{{ storage }} {{ data }}: array<vec4<{{ element }}>>;
fn load_{{ t.name }}(i: u32) -> vec4<{{ element }}> { return {{ data }}[i]; }
fn element_{{ t.name }}(i: u32) -> {{ element }} { return {{ data }}[i / 4][i % 4]; }
{% if t.writable %}
fn store_{{ t.name }}(i: u32, v: vec4<{{ element }}>) { {{ data }}[i] = v; }
{% endif %}
{% elif t.packed %}
{{ storage }} {{ data }}: array<vec4u>;
fn raw_{{ t.name }}(i: u32) -> vec4u { return {{ data }}[i]; }
fn load_{{ t.name }}(i: u32) -> Octet { return unpack_octet({{ data }}[i]); }
{% if t.writable %}
fn store_{{ t.name }}(i: u32, v: Octet) { {{ data }}[i] = pack_octet(v); }
{% endif %}
{% else %}
{{ storage }} {{ data }}: array<vec4f>;
fn raw_{{ t.name }}(i: u32) -> Octet { return Octet({{ data }}[2 * i], {{ data }}[2 * i + 1]); }
fn load_{{ t.name }}(i: u32) -> Octet { return raw_{{ t.name }}(i); }
{% if t.writable %}
fn store_{{ t.name }}(i: u32, v: Octet) { {{ data }}[2 * i] = v[0]; {{ data }}[2 * i + 1] = v[1]; }
{% endif %}
{% endif %}
{% endfor %}
