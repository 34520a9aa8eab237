import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from residual import task

app = ClientApp()


@app.train()
def train(message, context):
    config, partition = context.run_config, context.node_config["partition-id"]
    number, device = message.content["config"]["server-round"], config["device"]
    if config["seeds-each-message"]:
        torch.manual_seed(1000 * number + partition)
    ballast = []
    if 0 < config["greedy-from"] <= number:
        size = torch.cuda.mem_get_info()[1] * 6 // 10
        ballast.append(torch.empty(size, dtype=torch.uint8, device=device))
    model = task.ResNet18(config["width"]).to(device)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict(), strict=False)
    task.train(model, partition, config["images"], device)
    metrics = MetricRecord({"num-examples": config["images"], "partition": partition})
    content = RecordDict({"arrays": ArrayRecord(task.weights_of(model)), "metrics": metrics})
    return Message(content, reply_to=message)
