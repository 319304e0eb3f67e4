{# The inner loop on subgroup matrices. A subgroup sums a block of `height` by `width`, as fragments. #}
{% import "ops/tiles/staging.wgsl" as staging with context %}

{% macro prepare(tiles, slots) %}
var<workgroup> tiles: array<vec4u, {{ slots }}>;
alias Left = subgroup_matrix_left<f16, {{ unit.k }}, {{ unit.m }}>;
alias Right = subgroup_matrix_right<f16, {{ unit.n }}, {{ unit.k }}>;
alias Sums = subgroup_matrix_result<f32, {{ unit.n }}, {{ unit.m }}>;
{% endmacro %}

{% macro declare(name, sums) %}
{% for i in range(0, sums.height, unit.m) %}
  {% for j in range(0, sums.width, unit.n) %}var {{ name }}_{{ i }}_{{ j }} = Sums(); {% endfor %}

{% endfor %}
{% endmacro %}

{# Where this subgroup's block starts, if blocks are `size` rows, or columns, apart. The remainders
   prove the range: where a bounds check survives, NVIDIA's compiler loads a fragment piece by piece. #}
{% macro top(sums, size) %}thread / {{ unit.lanes * sums.across }} % {{ sums.down }} * {{ size }}{% endmacro %}
{% macro left(sums, size) %}thread / {{ unit.lanes }} % {{ sums.across }} * {{ size }}{% endmacro %}

{# The fragment `down` and `across` from (row, column) of a tile, where all four count after any transpose. #}
{% macro fragment(type, tile, row, column, down, across, transposed=False) -%}
{% if transposed -%}
subgroupMatrixLoad<{{ type }}, col_major>(&tiles, {{ tile.index(column, row ~ " / 8", across, down) }}, {{ tile.stride }}u)
{%- else -%}
subgroupMatrixLoad<{{ type }}, row_major>(&tiles, {{ tile.index(row, column ~ " / 8", down, across) }}, {{ tile.stride }}u)
{%- endif %}
{%- endmacro %}

{# Keeps columns of the left operand of `name` in registers, which frees their tile. #}
{% macro hold(name, sums, a, first_column) %}
{% for k in range(0, a.columns, unit.k) %}
{% for i in range(0, sums.height, unit.m) %}
  let {{ name }}_left_{{ i }}_{{ first_column + k }} = {{ fragment("Left", a, top(sums, sums.height), "0u", i, k) }};
{% endfor %}
{% endfor %}
  workgroupBarrier();
{% endmacro %}

{# name += a @ b, over `depth`. #}
{% macro multiply(name, sums, a, b, depth, transpose_a=False, transpose_b=False, held=False) %}
{% for k in range(0, depth, unit.k) %}
    {
{% for i in range(0, sums.height, unit.m) %}
      let a{{ i }} = {{ "%s_left_%d_%d" % (name, i, k) if held else fragment("Left", a, top(sums, sums.height), "0u", i, k, transpose_a) }};
{% endfor %}
{% for j in range(0, sums.width, unit.n) %}
      let b{{ j }} = {{ fragment("Right", b, "0u", left(sums, sums.width), k, j, transpose_b) }};
{% for i in range(0, sums.height, unit.m) %}
      {{ name }}_{{ i }}_{{ j }} = subgroupMatrixMultiplyAccumulate(a{{ i }}, b{{ j }}, {{ name }}_{{ i }}_{{ j }});
{% endfor %}
{% endfor %}
    }
{% endfor %}
{% endmacro %}

{# Stores `height` by `width` of each subgroup's block, from (i, j) on, side by side in `tile`. #}
{% macro store(name, sums, tile, i, j, height, width) %}
{% for down in range(0, height, unit.m) %}
{% for across in range(0, width, unit.n) %}
  subgroupMatrixStore<row_major>(&tiles, {{ tile.index(top(sums, height), left(sums, width // 8), down, across) }}, {{ name }}_{{ i + down }}_{{ j + across }}, {{ tile.stride }}u);
{% endfor %}
{% endfor %}
{% endmacro %}

{% macro spill(name, sums, tile) %}{{ store(name, sums, tile, 0, 0, sums.height, sums.width) }}{% endmacro %}

{# Runs the body for each octet of `scratch`, with `row` and `octet` as the sums count them in the part at (i, j). #}
{% macro each_passing(sums, scratch, i, j, guarded=True) %}
{% set body, octets = caller, scratch.octets // sums.across %}
{% call(n, down) staging.each_octet(scratch, guarded) %}
    let place = vec2u(row / {{ unit.m }} * {{ sums.height }} + {{ i }} + row % {{ unit.m }}, octet / {{ octets }} * {{ sums.width // 8 }} + {{ j // 8 }} + octet % {{ octets }});
    let passing = vec2u(base_row, octet);
    { let row = place.x; let octet = place.y; {{ body(n, down) }} }
{% endcall %}
{% endmacro %}

{# Runs the body for each octet of the sums, as `value` at `row` and `octet`, with what `early` loads there.
   Fragments have no elements to index, so they pass through `scratch`, part by part; with `reload` they
   come back from it. #}
{% macro drain(name, sums, scratch, early=None, reload=False) %}
{% set body, width = caller(), scratch.columns // sums.across %}
{% set across = sums.width // width %}
{% set parts = sums.height // unit.m * across %}
{% for part in range(-1, parts) %}
{% if early and part + 1 < parts %}
{% call(load) staging.fetch_early("early%d" % (part + 1), range(0, scratch.rows * scratch.octets, threads) | length) %}
{% call(n, _) each_passing(sums, scratch, (part + 1) // across * unit.m, (part + 1) % across * width, guarded=False) %}{{ load(n, early) }}{% endcall %}
{% endcall %}
{% endif %}
{% if part >= 0 %}
{% set i, j = part // across * unit.m, part % across * width %}
  workgroupBarrier();
{{ store(name, sums, scratch, i, j, unit.m, width) }}
  workgroupBarrier();
{% call(n, down) each_passing(sums, scratch, i, j) %}
    var value = {{ scratch.load("passing.x", "passing.y", down) }};
    {{ "let early = early%d_%d;" % (part, n) if early }}
    {{ body }}
    {{ scratch.store("value", "passing.x", "passing.y", down) if reload }}
{% endcall %}
{% if reload %}
  workgroupBarrier();
{% for column in range(0, width, unit.n) %}
  {{ name }}_{{ i }}_{{ j + column }} = {{ fragment("Sums", scratch, top(sums, unit.m), left(sums, width), 0, column) }};
{% endfor %}
{% endif %}
{% endif %}
{% endfor %}
{% endmacro %}

{% macro scale_rows(name, sums, scratch, factors) %}
{% call drain(name, sums, scratch, reload=True) %}value *= {{ factors }}[row];{% endcall %}
  workgroupBarrier();
{% endmacro %}
