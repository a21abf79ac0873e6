"""The default server and node directories, and the environment variables that override them."""

from platformdirs import user_data_path

DEFAULT_SERVER_HOME, SERVER_HOME_VARIABLE = user_data_path("fedmdd") / "server", "FEDMDD_SERVER_HOME"
DEFAULT_NODE_HOME, NODE_HOME_VARIABLE = user_data_path("fedmdd") / "node", "FEDMDD_NODE_HOME"
