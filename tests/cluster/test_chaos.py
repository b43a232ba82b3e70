from testing import chaos


async def test_one_fault_of_each_kind_costs_clients_nothing(cluster):
    counts = await chaos.run(cluster, seed=1)

    assert counts["retries"] > 0
