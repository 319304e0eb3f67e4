{# The inner loop on subgroup matrices. A subgroup sums a block of `height` by `width`, as fragments. #}
{% import "ops/tiles/staging.wgsl" as staging with context %}

{% macro functions() %}
alias Left = subgroup_matrix_left<f16, {{ unit.k }}, {{ unit.m }}>;
alias Right = subgroup_matrix_right<f16, {{ unit.n }}, {{ unit.k }}>;
alias Sums = subgroup_matrix_result<f32, {{ unit.n }}, {{ unit.m }}>;
{% endmacro %}

{% macro block_row(sums) %}thread / {{ unit.lanes * sums.across }} % {{ sums.down }}{% endmacro %}
{% macro first_row(sums) %}{{ block_row(sums) }} * {{ sums.height }}{% endmacro %}
{% macro first_column(sums) %}thread / {{ unit.lanes }} % {{ sums.across }} * {{ sums.width }}{% endmacro %}

{% macro declare(name, sums) %}
{% for i in range(0, sums.height, unit.m) %}
  {% for j in range(0, sums.width, unit.n) %}var {{ name }}_{{ i }}_{{ j }} = Sums(); {% endfor %}

{% endfor %}
{% endmacro %}

{# The fragment of `tile` at (row, column) from the slot `at`, where both count after any transpose. #}
{% macro fragment(type, tile, at, row, column, transposed) -%}
subgroupMatrixLoad<{{ type }}, {{ "col_major" if transposed else "row_major" }}>(&tiles, {{ at }} + {{
  tile.offset(column, row) if transposed else tile.offset(row, column) }}, {{ tile.stride }}u)
{%- endmacro %}

{# Keeps the left operand of `name` in registers, which frees its tile and saves loading it again. #}
{% macro hold(name, sums, a) %}
{% for k in range(0, a.columns, unit.k) %}
{% for i in range(0, sums.height, unit.m) %}
  let {{ name }}_left_{{ i }}_{{ k }} = {{ fragment("Left", a, a.at(first_row(sums), "0u"), i, k, False) }};
{% endfor %}
{% endfor %}
{% endmacro %}

{# name += a @ b #}
{% macro multiply(name, sums, a, b, transpose_a=False, transpose_b=False, shift="0", held=False) %}
  {
    let a_at = {{ a.at("0u", first_row(sums) ~ " / 8") if transpose_a else a.at(first_row(sums), "0u") }} + {{ shift }};
    let b_at = {{ b.at(first_column(sums), "0u") if transpose_b else b.at("0u", first_column(sums) ~ " / 8") }} + {{ shift }};
{% for k in range(0, a.rows if transpose_a else a.columns, unit.k) %}
    {
{% for i in range(0, sums.height, unit.m) %}
      let a{{ i }} = {{ "%s_left_%d_%d" % (name, i, k) if held else fragment("Left", a, "a_at", i, k, transpose_a) }};
{% endfor %}
{% for j in range(0, sums.width, unit.n) %}
      let b{{ j }} = {{ fragment("Right", b, "b_at", k, j, transpose_b) }};
{% for i in range(0, sums.height, unit.m) %}
      {{ name }}_{{ i }}_{{ j }} = subgroupMatrixMultiplyAccumulate(a{{ i }}, b{{ j }}, {{ name }}_{{ i }}_{{ j }});
{% endfor %}
{% endfor %}
    }
{% endfor %}
  }
{% endmacro %}

{% macro store_row(name, sums, i, tile, row) %}
{% for j in range(0, sums.width, unit.n) %}
  subgroupMatrixStore<row_major>(&tiles, {{ tile.at(row, first_column(sums) ~ " / 8") }} + {{ tile.offset(0, j) }}, {{ name }}_{{ i }}_{{ j }}, {{ tile.stride }}u);
{% endfor %}
{% endmacro %}

{% macro spill(name, sums, tile) %}
{% for i in range(0, sums.height, unit.m) %}
{{ store_row(name, sums, i, tile, first_row(sums) ~ " + %d" % i) }}
{% endfor %}
{% endmacro %}

{# Runs the body for each octet of the sums, as `value` at `row` and `octet`. Fragments have no
   elements to index, so they pass through `scratch`; with `reload` they come back from it. #}
{% macro drain(name, sums, scratch, reload=False) %}
{% set body = caller() %}
{% set scratch_row = block_row(sums) ~ " * %d" % unit.m %}
{% for i in range(0, sums.height, unit.m) %}
  workgroupBarrier();
{{ store_row(name, sums, i, scratch, scratch_row) }}
  workgroupBarrier();
{% call(_) staging.each_octet(scratch) %}
    let value = {{ scratch.load("at") }};
    let result_row = row / {{ unit.m }} * {{ sums.height }} + {{ i }} + row % {{ unit.m }};
    { let row = result_row; {{ body }} }
{% endcall %}
{% if reload %}
  workgroupBarrier();
{% for j in range(0, sums.width, unit.n) %}
  {{ name }}_{{ i }}_{{ j }} = {{ fragment("Sums", scratch, scratch.at(scratch_row, first_column(sums) ~ " / 8"), 0, j, False) }};
{% endfor %}
{% endif %}
{% endfor %}
{% endmacro %}

{% macro scale_rows(name, sums, scratch, factors) %}
{% call drain(name, sums, scratch, reload=True) %}
  let scaled = value * {{ factors }}[row];
  {{ scratch.store("at", "scaled") }}
{% endcall %}
{% endmacro %}
