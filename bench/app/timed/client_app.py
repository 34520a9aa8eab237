import threading

from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()


@app.train()
def train(message: Message, _context: Context) -> Message:
    metrics = MetricRecord({"num-examples": 1})
    content = RecordDict({"arrays": message.content["arrays"], "metrics": metrics})
    return Message(content, reply_to=message)


@app.query("quick")
def quick(message: Message, _context: Context) -> Message:
    return Message(RecordDict(), reply_to=message)


@app.query("slow")
def slow(message: Message, _context: Context) -> Message:
    threading.Event().wait()
    return Message(RecordDict(), reply_to=message)
