"""What the simulations of these tests run."""

from harness import write_app

DESCRIBING = """
    @client.query()
    def query(message, context):
        count = context.state.get("seen", {"count": 0})["count"] + 1
        ballast = bytes([count % 256]) * message.content["config"].get("ballast", 0)
        context.state["seen"] = ConfigRecord({"count": count, "ballast": ballast})
        meet(message, context)
        return answer(
            message,
            partition=context.node_config["partition-id"],
            partitions=context.node_config["num-partitions"],
            id=context.node_id,
            addressed=message.metadata.dst_node_id,
            count=count,
            pid=os.getpid(),
            gpus=os.environ.get("CUDA_VISIBLE_DEVICES"),
            hip=os.environ.get("HIP_VISIBLE_DEVICES"),
            job={key: it for key, it in os.environ.items() if "SLURM" in key or "WITHHELD" in key},
            threads=os.environ.get("OMP_NUM_THREADS"),
            cores=sorted(os.sched_getaffinity(0)),
            host=os.environ.get("SLURMD_NODENAME"),
        )

    def meet(message, context):
        # A test can hold one partition in one round, through files on its desk.
        place = f"{message.content['config']['round']}-{context.node_config['partition-id']}"
        hold = Path(context.run_config["desk"], f"hold-{place}")
        if hold.exists():
            hold.with_name(f"reached-{place}").write_text(str(os.getpid()))
        while hold.exists():
            time.sleep(0.02)
"""
ASKING = """
    @server.main()
    def main(grid, context):
        ballast, count = context.run_config["ballast"], context.run_config["rounds"]
        rounds = [ask(grid, round=n + 1, ballast=ballast) for n in range(count)]
        report(ids=list(grid.get_node_ids()), rounds=rounds, last=rounds[-1])
"""


def describing(sandbox, gate=None):
    """An app whose nodes say who and where they are, and how many messages they have had."""
    desk = gate.path if gate else sandbox.path
    config = {"rounds": 3, "ballast": 0, "seed": 0, "desk": desk}
    return write_app(sandbox, DESCRIBING, ASKING, config=config)


def column(answers, key):
    return [answer[key] for answer in answers]
