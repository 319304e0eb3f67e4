{% import "ops/tiles/staging.wgsl" as staging with context %}
{% import "ops/tiles/matrix.wgsl" if unit else "ops/tiles/portable.wgsl" as inner with context %}

{# Makes the workgroup's own rows of the tensors `names` the left operands of score0 and score1.
   Columns past the head's end are zeroed here, so the streamed side need not be. #}
{% macro take_own_rows(names) %}
{% set features = tiling.result_sums.columns %}
{% for name in names %}
{% set tile = tiling.own[loop.index0] %}
{% for first in range(0, features, tile.columns) %}
{{ staging.registers("own_%s%d" % (name, first), tile, q.packed) }}
{{ staging.fetch("own_%s%d" % (name, first), tile, "fetch_%s(head, top + row, %d + octet)" % (name, first // 8)) }}
{% endfor %}
{% endfor %}
{% for name in names %}
{% set side = loop.index0 %}
{% for first in range(0, features, tiling.own[side].columns) %}
{% set inside = "%d + octet < OCTETS" % (first // 8) if features > 8 * head_octets else None %}
{{ staging.stage("own_%s%d" % (name, first), tiling.own[side], q.packed, inside) }}
  workgroupBarrier();
{{ inner.hold("score%d" % side, tiling.score_sums, tiling.own[side], first) }}
{% endfor %}
{% endfor %}
{% endmacro %}

{# Multiplies the owned rows by the streamed ones, into tiling.scores. #}
{% macro compute_scores(streamed_head) %}
{% if not tiling.streamed[0].slots %}
    streaming = vec2u({{ streamed_head }}, first);
{% endif %}
{% for tile in tiling.scores %}
{% set name, side = "score%d" % loop.index0, loop.index0 %}
{{ inner.declare(name, tiling.score_sums) }}
{{ inner.multiply(name, tiling.score_sums, tiling.own[side], tiling.streamed[side], tiling.result_sums.columns, transpose_b=True, held=True) }}
{% endfor %}
{% for tile in tiling.scores %}
{{ inner.spill("score%d" % loop.index0, tiling.score_sums, tile) }}
{% endfor %}
    workgroupBarrier();
{% endmacro %}
