from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given, settings, strategies

from lmaudit.specs.overrides import quote_value


@settings(deadline=None, database=None, derandomize=True)
@given(strategies.text("\\\"' ,[]=é\na"))
def test_hydra_reads_a_quoted_value_as_it_was(text):
    assert OverridesParser.create().parse_override(f"a=[{quote_value(text)}]").value() == [text]
