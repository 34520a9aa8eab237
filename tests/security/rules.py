"""Who may make each call on a server with accounts and node authentication."""

from enum import Enum, auto


class Caller(Enum):
    NOBODY = auto()
    BAD_TOKEN = auto()
    VIEWER = auto()
    SUBMITTER = auto()
    ADMIN = auto()
    JOIN_TOKEN = auto()
    UNKNOWN_KEY = auto()
    NODE = auto()
    TASK_TOKEN = auto()
    SUPEREXEC = auto()


ANYONE = set(Caller)
ADMINS = {Caller.ADMIN}
SUBMITTERS = ADMINS | {Caller.SUBMITTER}
VIEWERS = SUBMITTERS | {Caller.VIEWER}
# The holder of a join token signs with a key that is not yet registered.
SIGNERS = {Caller.NODE, Caller.UNKNOWN_KEY, Caller.JOIN_TOKEN}
OBJECTS = "PullMessages PushMessages PullObject PushObject ConfirmMessageReceived"

_TABLE = [
    ("Control", ANYONE, "GetLoginDetails GetAuthTokens"),
    ("Control", VIEWERS, "ListRuns StreamLogs ListNodes"),
    ("Control", SUBMITTERS, "StartRun StopRun"),
    ("Control", VIEWERS, "ListFederations ShowFederation"),
    ("Control", SUBMITTERS, "CreateFederation ArchiveFederation"),
    ("Control", SUBMITTERS, "AddNodeToFederation RemoveNodeFromFederation"),
    # Of the default federation, which is what an empty request names.
    ("Control", ADMINS, "ConfigureSimulationFederation"),
    ("Control", ADMINS, "RegisterNode UnregisterNode"),
    ("Control", SUBMITTERS, "PullArtifacts"),
    ("Operator", SUBMITTERS, "PullOutputs GetCode"),
    ("Operator", VIEWERS, "FindRuns GetEvidence ListCurves"),
    ("Operator", ADMINS, "Backup Prune"),
    ("Operator", ANYONE, "GetServer"),
    ("Operator", VIEWERS, "GetRun ListRuns WaitForRun ReadLog ListNodes ListEvents Explain"),
    ("Operator", VIEWERS, "ApproveLogin ListMetrics GetCampaign ListCampaigns ReportCampaign"),
    ("Operator", SUBMITTERS, "SubmitRun StopRun SubmitCampaign SteerCampaign GetStoredApp"),
    ("Operator", SUBMITTERS, "ResumeRun"),
    ("Operator", ADMINS, "AddNode LabelNode DrainNode ResumeNode RemoveNode"),
    ("Operator", ADMINS, "CreateToken ListTokens RevokeToken"),
    # Each is told that it cannot register itself.
    ("Fleet", SIGNERS, "RegisterNode"),
    ("Fleet", {Caller.NODE}, "CreateNode ActivateNode DeactivateNode DeleteNode UnregisterNode"),
    ("Fleet", {Caller.NODE}, f"SendNodeHeartbeat GetRun GetFab {OBJECTS}"),
    # Its only answer is that the caller is too old.
    ("Fleet", {Caller.NODE}, "Ping"),
    ("Supervision", {Caller.NODE, Caller.JOIN_TOKEN}, "Attach"),
    ("Supervision", {Caller.NODE}, "Watch ReportFault Detach"),
    ("NodeRunner", {Caller.NODE}, "Take Confirm Reply Watch Review ListSpent Share ShareFile"),
    # Its only answer is that the caller is too old.
    ("GroupRunner", {Caller.NODE}, "Watch"),
    ("AppRunner", {Caller.TASK_TOKEN}, "Send Await Collect Describe"),
    ("Checkpointing", {Caller.TASK_TOKEN}, "Begin Tell Assess Keep Gather"),
    ("Checkpointing", {Caller.TASK_TOKEN}, "ListFiles GetPiece PutPiece"),
    ("Executor", {Caller.TASK_TOKEN}, "Adopt Append AwaitEnd PutOutput Conclude"),
    ("Runtime", {Caller.SUPEREXEC}, "AcquireTask PullPendingTasks ClaimTask"),
    ("Runtime", {Caller.TASK_TOKEN}, "PullTaskInput PushTaskOutput SendTaskHeartbeat"),
    ("Runtime", {Caller.TASK_TOKEN}, f"PushLogs GetNodes {OBJECTS}"),
    # Releases that have no credential to show are served only on a trusted or private listener.
    ("ServerAppIo", {Caller.SUPEREXEC}, "ListAppsToLaunch RequestToken PullPendingTasks ClaimTask"),
    ("ServerAppIo", {Caller.SUPEREXEC, Caller.TASK_TOKEN}, "GetRun"),
    ("ServerAppIo", {Caller.TASK_TOKEN}, "PullAppInputs PushAppOutputs UpdateRunStatus"),
    ("ServerAppIo", {Caller.TASK_TOKEN}, "PullTaskInput PushTaskOutput SendTaskHeartbeat"),
    ("ServerAppIo", {Caller.TASK_TOKEN}, f"SendAppHeartbeat PushLogs GetNodes {OBJECTS}"),
    ("Health", ANYONE, "Check Watch"),
    ("Probe", ANYONE, "Describe Hold Discard"),
    ("Probe", SIGNERS, "CheckKey"),
]

RULES = {
    f"{service}/{call}": allowed for service, allowed, calls in _TABLE for call in calls.split()
}
