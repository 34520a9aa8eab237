import os
import shutil

from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

client = ClientApp()
server = ServerApp()


@server.main()
def main(_grid, context):
    folder = os.environ["UMBEL_RUN_DIR"]
    shutil.copytree(context.run_config["source"], folder, symlinks=True, dirs_exist_ok=True)
    print(f"wrote to {folder}; S3 secret: {'UMBEL_S3_SECRET_ACCESS_KEY' in os.environ}")
