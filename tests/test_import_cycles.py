"""No import cycle is too large to read. Imports for type checking and inside functions count."""

import grimp
import pytest


@pytest.mark.parametrize("package", ["amqpg", "amqpg_outbox"])
def test_no_import_cycle_has_more_than_four_modules(package):
    graph = grimp.build_graph(package, exclude_type_checking_imports=False, cache_dir=None)
    assert graph.count_imports() > len(graph.modules)
    for module in graph.modules:
        others = graph.find_upstream_modules(module) & graph.find_downstream_modules(module)
        cycle = sorted({module, *others})
        assert len(cycle) <= 4, f"these modules import each other: {cycle}"
