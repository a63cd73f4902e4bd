import os

import pytest

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true")

import mlflow
import mlflow.tensorflow

from regraft.integrations.mlflow import transform_model
from support import models, stock

SWAP = "replace_op(old=Relu, new=Elu)"


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    mlflow.set_tracking_uri(f"sqlite:///{folder}/store.db")
    mlflow.set_experiment(experiment_id=mlflow.create_experiment("test", str(folder / "artifacts")))
    with mlflow.start_run() as run:
        module = models.Dense()
        signatures = {"signatures": {"serving_default": module.__call__}}
        mlflow.tensorflow.log_model(
            module,
            name="model",
            registered_model_name="dense",
            pip_requirements=[],
            saved_model_kwargs=signatures,
        )
    return run.info.run_id


def test_an_allowed_verdict_registers_a_version_that_mlflow_loads(client, first_run):
    logged = transform_model(
        client, "models:/dense/1", SWAP, register_as="dense", allow=["changed"]
    )
    loaded = mlflow.tensorflow.load_model(f"models:/dense/{logged.version}")
    stock.assert_close(models.elu(models.X @ models.KERNEL), loaded(models.X))
    data = mlflow.get_run(logged.run_id).data
    assert data.tags["regraft.verdict"] == "changed" and data.metrics["regraft.largest_error"] > 0


def test_any_other_verdict_is_logged_and_not_registered(client, first_run):
    logged = transform_model(client, f"runs:/{first_run}/model", SWAP, register_as="other")
    assert (logged.report.verdict, logged.version, logged.model_uri) == ("changed", None, None)
    assert [model.name for model in mlflow.search_registered_models()] == ["dense"]
    assert (
        mlflow.artifacts.load_dict(f"runs:/{logged.run_id}/regraft/report.json")["verdict"]
        == "changed"
    )
