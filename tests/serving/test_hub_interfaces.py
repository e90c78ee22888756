from bertie.serving.hub_client import interface_of
from bertie.tasks.classify import Classify
from bertie.tasks.regress import Regress


def test_a_new_pooled_task_needs_no_entry():
    class Ordinal(Regress):
        name = "ordinal"

    assert interface_of(Ordinal()) is interface_of(Classify())
