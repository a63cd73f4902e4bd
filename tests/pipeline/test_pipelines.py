import pytest

from regraft import RegraftError
from regraft_service.formats import graphdef
from regraft_service.pipeline import runner
from support.engine import run_pipeline
from support.graphs import relu_graph


def test_a_pasted_gtt_pipeline_parses_with_its_quotes_and_line_breaks():
    text = (
        'strip_unused_nodes(type=float, shape="1,299,299,3") \\\n remove_nodes(op=Identity,\r\n'
        "\top = CheckNumerics) # why\nfold_constants(ignore_errors=true)"
    )
    strip, remove, fold = runner.plan(text)
    assert (strip.args.shape, remove.args.op, fold.ignore_errors) == (
        "1,299,299,3",
        ["Identity", "CheckNumerics"],
        True,
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "fold_constant",
            "column 1: there is no transform 'fold_constant'. Did you mean 'fold_constants'?",
        ),
        (
            "fold_constants(ignore_error=true)",
            "column 16: fold_constants has no argument 'ignore_error'. Did you mean "
            "'ignore_errors'?",
        ),
        ("optimize\nremove_nodes(op=Identity", "line 2, column 25: it ends inside a bracket"),
        ("optimize, extract", "separated by spaces"),
        ("replace_op(old=Relu)", "needs the argument 'new'"),
        ("replace_op(old=Relu, old=Elu, new=Tanh)", "takes 'old' only once"),
        ("fold_constants(ignore_errors=maybe)", "must be true or false, not 'maybe'"),
        ("strip_unused_nodes(shape=1,2)", "Put a value with commas in quotes"),
        ("remove_nodes(op=\u201cIdentity\u201d)", "typographic quote"),
        ('remove_nodes(op="Identity)', "never closed"),
    ],
)
def test_a_mistake_is_shown_with_its_place(text, words):
    with pytest.raises(RegraftError) as caught:
        runner.plan(text)
    assert caught.value.reason == "BAD_PIPELINE" and words in str(caught.value)


def test_ignore_errors_undoes_the_half_of_a_step_that_ran():
    model, (journal,) = run_pipeline(
        "replace_op(old=Relu, new=MatMul, ignore_errors=true)", relu_graph()
    )
    assert graphdef.to_proto(model.module) == relu_graph()
    assert "MatMul takes 2" in journal.warnings[0]
