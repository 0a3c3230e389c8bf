"""The names under which our classes, functions and callbacks are stored.

A stored name never changes. To move or rename the code, change only the second column. A test
fails if anything of ours reaches a store without a row here, and `tests/released/stored.txt` lists
each row's fields and methods. `base/stored.py` does the pickling.
"""

from anabranch.base import old_imports, stored

# Paths leave out "anabranch.". What came after format 1 has no third column.
_TABLE = """
# Stored name                     Where the code is                                               What format 1 wrote

# Errors
Error                             base.errors:Error                                               base.errors:Error
UsageError                        base.errors:UsageError                                          base.errors:UsageError
EmptyError                        base.errors:EmptyError                                          base.errors:EmptyError
UnroutableKeyError                base.errors:UnroutableKeyError                                  base.errors:UnroutableKeyError
ShippingError                     base.errors:ShippingError                                       base.errors:ShippingError
ReadError                         base.errors:ReadError                                           base.errors:ReadError
WriteError                        base.errors:WriteError                                          base.errors:WriteError
BadRecordError                    base.errors:BadRecordError
CancelledError                    base.errors:CancelledError
OutputExistsError                 base.errors:OutputExistsError                                   base.errors:OutputExistsError
UnavailableError                  base.errors:UnavailableError                                    base.errors:UnavailableError
DivertLimitError                  base.errors:DivertLimitError                                    base.errors:DivertLimitError
CollectionError                   base.errors:CollectionError                                     base.errors:CollectionError
CompileError                      base.errors:CompileError                                        base.errors:CompileError
TransactionLimitError             base.errors:TransactionLimitError
EngineError                       base.errors:EngineError                                         base.errors:EngineError
WorkerLostError                   base.errors:WorkerLostError                                     base.errors:WorkerLostError
StoreError                        base.errors:StoreError                                          base.errors:StoreError
DamagedStoreError                 base.errors:DamagedStoreError                                   base.errors:DamagedStoreError
StoreVersionError                 base.errors:StoreVersionError                                   base.errors:StoreVersionError
StoreInUseError                   base.errors:StoreInUseError                                     base.errors:StoreInUseError
UnknownMethodError                base.errors:UnknownMethodError                                  base.errors:UnknownMethodError
NoSuchVatError                    base.errors:NoSuchVatError                                      base.errors:NoSuchVatError
RevokedError                      base.errors:RevokedError                                        base.errors:RevokedError
RemoteError                       base.errors:RemoteError                                         base.errors:RemoteError
MessageTooLargeError              base.errors:MessageTooLargeError                                base.errors:MessageTooLargeError
PoisonError                       base.errors:PoisonError                                         base.errors:PoisonError
StateError                        base.errors:StateError                                          base.errors:StateError
AliasError                        base.errors:AliasError                                          base.errors:AliasError
TimedOutError                     base.errors:TimedOutError                                       base.errors:TimedOutError
StuckError                        base.errors:StuckError                                          base.errors:StuckError
MissingExtraError                 base.errors:MissingExtraError                                   base.errors:MissingExtraError
Failure                           base.failures:Failure                                           base.failures:Failure
MissingCode                       base.stored:MissingCode                                         vats.core.names:MissingCode
NotSupplied                       vats.core.names:NotSupplied                                     vats.core.names:NotSupplied
Undo                              vats.core.outcomes:Undo                                         vats.core.outcomes:Undo

# Vats
Ref                               vats.references:Ref                                             vats.references:Ref
make_ref                          vats.references:_ref                                            vats.references:_ref
stored_enum_member                base.stored:find_member
stored_enum_flags                 base.stored:join_flags
Method                            vats.references:Method                                          vats.references:Method
make_exception                    vats.scope:_exception                                           vats.scope:_exception
heap_container                    vats.core.heap:_container                                       vats.core.heap:_container
heap_object                       vats.core.heap:_object                                          vats.core.heap:_object
heap_method                       vats.core.heap:_method                                          vats.core.heap:_method
heap_promise                      vats.core.heap:_promise                                         vats.core.heap:_promise
load_each                         vats.core.outcomes:_each                                        vats.core.outcomes:_each
empty_container                   vats.containers.tracking:empty_container                        vats.containers.tracking:_empty
Dict                              vats.containers.dicts:Dict                                      vats.containers.dicts:Dict
List                              vats.containers.lists:List                                      vats.containers.lists:List
Set                               vats.containers.sets:Set                                        vats.containers.sets:Set
Matrix                            vats.containers.matrix:Matrix                                   vats.containers.matrix:Matrix
LargeDict                         vats.containers.large.mapping:LargeDict
Segment                           vats.containers.large.segments:Segment
after                             vats.verbs:after                                                vats.verbs:after
destroy                           vats.verbs:destroy                                              vats.verbs:destroy
effect                            vats.verbs:effect                                               vats.verbs:effect
effect_key                        vats.verbs:effect_key                                           vats.verbs:effect_key
cancel                            vats.verbs:cancel
shield                            vats.verbs:shield
first                             vats.verbs:first
sleep                             vats.awaitables:sleep
start                             vats.awaitables:start
Lock                              vats.awaitables:Lock
every                             vats.schedules:every
repeat_on_schedule                vats.schedules:repeat
run_on_schedule                   vats.schedules:run_once
kept_object                       vats.core.methods.frames:kept_object
saved_error                       vats.core.methods.frames:saved_error
ListIterator                      vats.core.methods.tools:ListIterator
KeyIterator                       vats.core.methods.tools:KeyIterator
export                            vats.verbs:export                                               vats.verbs:export
gather                            vats.verbs:gather                                               vats.verbs:gather
now                               vats.verbs:now                                                  vats.verbs:now
once                              vats.verbs:once                                                 vats.verbs:once
promise                           vats.verbs:promise                                              vats.verbs:promise
send                              vats.verbs:send                                                 vats.verbs:send
spawn                             vats.verbs:spawn                                                vats.verbs:spawn
timeout                           vats.verbs:timeout                                              vats.verbs:timeout
wait                              vats.verbs:wait                                                 vats.verbs:wait
when                              vats.verbs:when                                                 vats.verbs:when
OnceTarget                        vats.verbs:_OnceTarget                                          vats.verbs:_Once
once_key                          vats.verbs:_mark                                                vats.verbs:_mark
local_class                       vats.local_classes:_class                                       vats.nicknames:_class
call_succeeded                    vats.bulk:_succeeded                                            vats.bulk:_succeeded
call_failed                       vats.bulk:_failed                                               vats.bulk:_failed

# Authority
FarFile                           vats.authority.farfile:FarFile                                  vats.authority.farfile:FarFile
FarFile.wrote                     vats.authority.farfile:FarFile._wrote                           _wrote
FarFile.write_again               vats.authority.farfile:FarFile._write_again                     _write_again
FarFile.rested                    vats.authority.farfile:FarFile._rested                          _rested
write_at                          vats.authority.farfile:write_at                                 vats.authority.farfile:write_at
read_bytes                        vats.authority.farfile:read_bytes                               vats.authority.farfile:read_bytes
read_lines                        vats.authority.farfile:read_lines                               vats.authority.farfile:read_lines
revocable                         vats.authority.proxies:revocable                                vats.authority.gates:revocable
RevocableProxy                    vats.authority.proxies:RevocableProxy                           vats.authority.gates:Gate
RevocableProxy.narrowed           vats.authority.proxies:RevocableProxy._narrowed                 _narrowed
RevocableProxy.broken             vats.authority.proxies:RevocableProxy._broken                   _broken
Revoker                           vats.authority.proxies:Revoker                                  vats.authority.gates:Revoker
deny_method                       vats.authority.proxies:_deny                                    vats.authority.gates:_deny
proxy_failed                      vats.authority.proxies:_failed                                  vats.authority.gates:_failed
MakerRevoker                      vats.authority.makers:MakerRevoker                              vats.authority.makers:MakerRevoker
Maker                             vats.authority.makers:_Maker                                    vats.authority.makers:_Maker
Maker.united                      vats.authority.makers:_Maker._united                            _united
VatMaker                          vats.authority.makers:VatMaker                                  vats.authority.makers:VatMaker
VatMaker.spawn_again              vats.authority.makers:VatMaker._spawn_again                     _spawn_again
Supercluster                      vats.authority.makers:Supercluster                              vats.authority.makers:Supercluster
describe_maker                    vats.authority.makers:_describe                                 vats.authority.makers:_describe
give_value                        vats.authority.makers:_give                                     vats.authority.makers:_give
give_nothing                      vats.authority.makers:_nothing                                  vats.authority.makers:_nothing
unless_gone                       vats.authority.makers:_unless_gone                              vats.authority.makers:_unless_gone

# Workflows
Worker                            flows.context:Worker                                            flows.strategy:Worker
KeyGroups                         flows.groups:KeyGroups
Route                             flows.runtime.supply:Route
Target                            flows.runtime.rerouting:Target
RoutingChange                     flows.runtime.rerouting:Change
Move                              flows.runtime.moving:Move
StatePage                         flows.runtime.views:Page
joined_pages                      flows.runtime.views:joined_pages
FarTimers                         flows.runtime.far_timers:FarTimers
HeldCalls                         flows.runtime.held_calls:HeldCalls
HeldCalls.release                 flows.runtime.held_calls:HeldCalls._release
Batch                             flows.context:Batch                                             flows.strategy:Batch
Strategy                          flows.strategy:Strategy                                         flows.strategy:Strategy
Local                             flows.strategy:Local                                            flows.strategy:Local
Single                            flows.strategy:Single                                           flows.strategy:Single
DROP                              base.drop:DROP                                                  flows.operation:DROP
Timing                            flows.timing:Timing                                             flows.watermarks:Timing
TimeReport                        flows.runtime.watermarks:TimeReport                             flows.watermarks:Report
TimeLinks                         flows.timing:TimeLinks
StampingNode                      flows.runtime.watermarks:StampingNode
ReaderTimes                       flows.runtime.watermarks:ReaderTimes                            flows.watermarks:Progress
Watermarks                        flows.runtime.watermarks:Watermarks                             flows.watermarks:Watermarks
Layout                            flows.layout:Layout                                             flows.layout:Layout
NewWorker                         flows.layout:NewWorker                                          flows.layout:Birth
NodeIdentity                      flows.layout:NodeIdentity
JobController                     flows.runtime.controller:JobController                          flows.controller:Controller
JobController.begin               flows.runtime.controller:JobController._begin                   _begin
JobController.stopped             flows.runtime.controller:JobController._stopped                 _stopped
JobController.retire              flows.runtime.controller:JobController._retire                  _retire
JobController.remove_retired      flows.runtime.controller:JobController._remove_retired          _bury
JobController.ask                 flows.runtime.controller:JobController._ask                     _ask
JobController.close               flows.runtime.controller:JobController._close                   _close
JobController.closed              flows.runtime.controller:JobController._closed                  _closed
JobController.tick                flows.runtime.rounds:Rounds._tick                               _tick
JobController.close_workers       flows.runtime.controller:JobController._close_workers
JobController.destroy_retired     flows.runtime.controller:JobController._destroy_retired
JobController.catch_up            flows.runtime.rerouting:Rerouting._catch_up
JobController.ask_for_round       flows.runtime.rerouting:Rerouting._ask_for_round
JobController.moved_some          flows.runtime.rerouting:Rerouting._moved_some
JobController.switched            flows.runtime.rerouting:Rerouting._switched
JobController.let_leave           flows.runtime.rerouting:Rerouting._let_leave
JobController.leave               flows.runtime.rerouting:Rerouting._leave
JobController.end_change          flows.runtime.rerouting:Rerouting._end_change
JobController.round_done          flows.runtime.rounds:Rounds._round_done                         _rounded
JobController.flush               flows.runtime.rounds:Rounds._flush                              _flush
JobController.watermark_taken     flows.runtime.rounds:Rounds._watermark_taken                    _marked
JobController.end                 flows.runtime.controller:JobController._end                     _end
JobController.published           flows.runtime.controller:JobController._published
StoredJob                         flows.runtime.controller:StoredJob                              flows.controller:Stored
TimedNode                         flows.runtime.rounds:TimedNode                                  flows.controller:Timed
call_all                          flows.runtime.rounds:call_all                                   flows.controller:_tell
freeze_all                        flows.runtime.controller:_freeze                                flows.controller:_freeze
total_read                        flows.runtime.controller:_total                                 flows.controller:_total
WorkerVat                         flows.runtime.worker:WorkerVat                                  flows.worker:WorkerVat
WorkerVat.resume                  flows.runtime.turn_taking:TurnTaker.resume                      _resume
WorkerVat.wake                    flows.runtime.event_time:TimedWorker._wake                      _wake
WorkerVat.finish_keys             flows.runtime.worker:WorkerVat._finish
WorkerVat.rescale                 flows.runtime.worker:WorkerVat._rescale
WorkerVat.stop_keeping            flows.runtime.event_time:TimedWorker._stop_keeping
WorkerVat.fire_last_timers        flows.runtime.worker:WorkerVat._fire_last_timers
WorkerVat.pass_over_keys          flows.runtime.worker:WorkerVat._pass_over_keys
WorkerVat.final_counts            flows.runtime.worker:WorkerVat._final_counts
Backlog                           flows.runtime.backlog:Backlog
PutOff                            flows.runtime.backlog:PutOff
WaitingBatches                    flows.runtime.waiting:WaitingBatches
times_in                          flows.runtime.watermarks:times_in
WorkerVat.fire_timers             flows.runtime.turn_taking:TurnTaker._fire_timers                _ring
WorkerVat.report_times            flows.runtime.turn_taking:TurnTaker._report_times
ReaderVat                         flows.runtime.reader:ReaderVat                                  flows.reader:ReaderVat
ReaderVat.fetched                 flows.runtime.reader:ReaderVat._fetched                         _fetched
ReaderVat.rested                  flows.runtime.reader:ReaderVat._rested                          _rested
ReaderVat.turn_done               flows.runtime.reader_base:ReaderBase._turn_done                 _landed
ReaderVat.report_answered         flows.runtime.reader_base:ReaderBase._report_answered           _heard
ReadTurn                          flows.runtime.reader_base:ReadTurn                              flows.reader:Flight
Outbox                            flows.runtime.outbox:Outbox                                     flows.outbox:Outbox
Outbox.write                      flows.runtime.outbox:Outbox._write                              _write
Outbox.written                    flows.runtime.outbox:Outbox._written                            _written
Outbox.diverted                   flows.runtime.outbox:Outbox._diverted
Outbox.publishing_is_due          flows.runtime.outbox:Outbox._publishing_is_due
Outbox.failed                     flows.runtime.outbox:Outbox._failed                             _failed
write_to_sink                     flows.runtime.sink_effects:write_to_sink                        flows.outbox:write_to_sink
publish_sink                      flows.runtime.sink_effects:publish_sink
fetch                             flows.runtime.fetching:fetch                                    flows.fetching:fetch
Quiet                             flows.runtime.fetching:Quiet
Helper                            flows.runtime.helping:Helper
Request                           flows.runtime.helping:Request
Prepared                          flows.runtime.helping:Prepared
ReadAhead                         flows.runtime.read_ahead:ReadAhead
ReaderVat.helpers_found           flows.runtime.reader:ReaderVat._helpers_found
ReaderVat.helper_answered         flows.runtime.reader:ReaderVat._helper_answered
Ticks                             flows.runtime.ticks:Ticks
close_follower                    flows.runtime.fetching:close_follower                           flows.fetching:hang_up
Places                            flows.runtime.places:Places                                     flows.fetching:Places
KeyTimers                         flows.runtime.timers:KeyTimers                                  flows.alarms:Alarms
Throttle                          flows.runtime.throttle:Throttle                                 flows.throttle:Throttle
StateView                         flows.runtime.views:StateView                                   flows.views:StateView
Counters                          flows.status.counters:Counters                                  flows.tally:Tally
HotKeys                           flows.status.hotkeys:HotKeys                                    flows.hotkeys:HotKeys
SkipRequest                       flows.runtime.state:SkipRequest

# Strategies
Keyed                             strategies.keyed:Keyed                                          strategies.keyed:Keyed
Adaptive                          strategies.adaptive:Adaptive
Splitting                         strategies.splitting:Splitting                                  strategies.splitting:Splitting
Shuffle                           strategies.splitting:Shuffle                                    strategies.splitting:Shuffle
Roles                             strategies.splitting:Roles                                      strategies.splitting:Roles
PartialKey                        strategies.choices:PartialKey                                   strategies.choices:PartialKey
WChoices                          strategies.choices:WChoices                                     strategies.choices:WChoices
DChoices                          strategies.choices:DChoices                                     strategies.choices:DChoices
JoinMatrix                        strategies.joins:JoinMatrix                                     strategies.joins:JoinMatrix
JoinBiclique                      strategies.joins:JoinBiclique                                   strategies.joins:JoinBiclique
ContRand                          strategies.joins:ContRand                                       strategies.joins:ContRand
RepartitionedOutput               strategies.stateless:RepartitionedOutput                        strategies.stateless:RepartitionedOutput

# Streams and connectors
Window                            streams.windows:Window                                          streams.windows:Window
Nothing                           streams.collecting.reductions:Nothing                           streams.reductions:Nothing
ManyTimers                        streams.time.timers:ManyTimers
Whole                             flows.gathering:Whole                                           engines.live.whole:Whole
Counting                          engines.live.counting:Counting
Queued                            engines.live.calling:Queued
CallQueue                         engines.live.calling:CallQueue
CallQueue.answered                engines.live.calling:CallQueue._answered
CallQueue.failed                  engines.live.calling:CallQueue._failed
PieceOutcome                      engines.live.calling:PieceOutcome
await_calls                       engines.live.calling:await_calls
Mailbox                           engines.live.query:Mailbox                                      engines.live.query:Mailbox
Place                             connectors.source:Place                                         connectors.source:Place
SourceBatch                       connectors.source:SourceBatch                                   connectors.source:Batch
make_text_batch                   connectors.source:_text_batch
no_place                          connectors.source:_nowhere                                      connectors.source:_nowhere
PollResult                        connectors.following:PollResult                                 connectors.following:News
TrackRecords                      connectors.following:TrackRecords                               connectors.following:Piece
Position                          connectors.cursor:Position                                      connectors.cursor:Position
FilePosition                      connectors.files.tailing.tracks:FilePosition                    connectors.tailing:Mark
ColumnPosition                    connectors.postgres.rounds:ColumnPosition                       connectors.postgres.polling:Mark
MapItems                          connectors.arrow.records:MapItems
CapturePosition                   connectors.postgres.capture.follower:CapturePosition
TableProgress                     connectors.postgres.capture.follower:TableProgress
WalPlace                          connectors.postgres.capture.wal:WalPlace
Relation                          connectors.postgres.capture.decoding:Relation
EncodedBatch                      connectors.source:EncodedBatch
TablePosition                     connectors.lake.following:TablePosition
Held                              connectors.holding:Held
StagedBatches                     connectors.staging.appender:StagedBatches
Change                            connectors.changes:Change
TableName                         connectors.changes:TableName
ExactText                         connectors.changes:ExactText
KafkaMessage                      connectors.kafka.formats:KafkaMessage                           connectors.kafka.formats:KafkaMessage

# Programs
ServiceController                 programs.runtime.controller:ServiceController                   programs.runtime.steward:Steward
ServiceController.drain           programs.runtime.controller:ServiceController._drain            _drain
ServiceController.grow            programs.runtime.controller:ServiceController._grow             _grow
ServiceController.move            programs.runtime.controller:ServiceController._move             _move
ServiceController.shrink          programs.runtime.controller:ServiceController._shrink           _shrink
ServiceController.reopen          programs.runtime.controller:ServiceController._reopen           _reopen
ServiceEntry                      programs.runtime.controller:ServiceEntry                        programs.runtime.steward:Door
ProgramWorker                     programs.runtime.worker:ProgramWorker                           programs.runtime.keeper:Keeper
ProgramWorker.move_keys           programs.runtime.worker:ProgramWorker._move_keys
ProgramWorker.ended               programs.runtime.worker:ProgramWorker._ended                    _ended
ProgramWorker.gathered            programs.runtime.worker:ProgramWorker._gathered                 _gathered
ProgramWorker.work                programs.runtime.worker:ProgramWorker._work                     _work
ProgramWorker.slice_failed        programs.runtime.worker:ProgramWorker._slice_failed             _choked
ProgramWorker.set_up              programs.runtime.worker:ProgramWorker.set_up                    furnish
only_outcome                      programs.runtime.batches:only_outcome                           programs.runtime.keeper:_only
calls_failed                      programs.runtime.batches:calls_failed                           programs.runtime.keeper:_failed
flatten_outcomes                  programs.runtime.batches:flatten_outcomes                       programs.runtime.keeper:_flattened
renumber_outcomes                 programs.runtime.batches:_renumbered                            programs.runtime.keeper:_renumbered
WorkerShare                       programs.runtime.executor:WorkerShare                           programs.runtime.executor:Holdings
merge_outcomes                    programs.runtime.batches:merge_outcomes                         programs.runtime.batches:reunite
ServiceMethod                     programs.runtime.service:ServiceMethod                          programs.runtime.service:ServiceMethod
CallFrame                         programs.runtime.frames:CallFrame                               programs.runtime.frames:Frame
array_view                        programs.runtime.frames:_view                                   programs.runtime.frames:_view
method_sentinel                   programs.runtime.frames:_sentinel                               programs.runtime.frames:_sentinel
END                               programs.runtime.guards:END                                     programs.runtime.guards:END
Guard                             programs.runtime.guards:Guard                                   programs.runtime.guards:Guard
Raised                            programs.runtime.guards:_Raised                                 programs.runtime.guards:_Raised
unless_error                      programs.runtime.guards:_unless_error                           programs.runtime.guards:_unless_error
CounterReplica                    programs.elements:CounterReplica                                programs.elements:Counts
DefaultDictReplica                programs.elements:DefaultDictReplica                            programs.elements:Defaults
Coordinator                       programs.runtime.transactions.coordinator:Coordinator
Coordinator.step                  programs.runtime.transactions.coordinator:Coordinator._step
Coordinator.closed                programs.runtime.transactions.coordinator:Coordinator._closed
Coordinator.confirmed             programs.runtime.transactions.coordinator:Coordinator._confirmed
Coordinator.fetched               programs.runtime.transactions.coordinator:Coordinator._fetched
Coordinator.step_failed           programs.runtime.transactions.coordinator:Coordinator._step_failed
TransactionCounts                 programs.runtime.transactions.counts:TransactionCounts
Gate                              programs.runtime.transactions.gate:Gate
PickledPiece                      programs.runtime.transactions.entries:Pickled
UnreadablePiece                   programs.runtime.transactions.entries:Unreadable

# Web-keys
Gateway                           web.channels.gateway:Gateway                                    web.office:Office
Keys                              web.channels.keys:Keys                                          web.keys:Keys
Grant                             web.channels.keys:Grant                                         web.keys:Grant
Hook                              web.channels.keys:Hook                                          web.keys:Hook
Base                              web.protocol.addresses:Base                                     web.addresses:Base
Origin                            web.protocol.addresses:Origin                                   web.addresses:Origin
make_web_ref                      web.client.references:_web_ref                                  web.far:_far
Channel                           web.protocol.channel:Channel                                    web.channel:Channel
Refusal                           web.protocol.wire:Refusal                                       web.wire:Refusal
WrongServerError                  web.protocol.transport:WrongServerError                         web.transport:ImpostorError
OutgoingChannels                  web.channels.outgoing:OutgoingChannels                          web.links:Links
OutgoingChannels.send             web.channels.outgoing:OutgoingChannels._send                    _send
OutgoingChannels.on_response      web.channels.outgoing:OutgoingChannels._on_response             _heard
OutgoingChannels.go_on            web.channels.outgoing:OutgoingChannels._go_on                   _go_on
OutgoingChannel                   web.channels.outgoing:_OutgoingChannel                          web.links:_Link
call_web_key                      web.channels.outgoing:call_web_key                              web.links:call_web_key
IncomingChannels                  web.channels.incoming:IncomingChannels                          web.inbox:Inbox
IncomingChannels.respond          web.channels.incoming:IncomingChannels._respond                 _respond
IncomingChannels.expire           web.channels.incoming:IncomingChannels._expire                  _expire
IncomingChannels.succeeded        web.channels.incoming:IncomingChannels._succeeded               _succeeded
IncomingChannels.failed           web.channels.incoming:IncomingChannels._failed                  _failed
IncomingChannels.refuse           web.channels.incoming:IncomingChannels._refuse                  _refuse
IncomingChannel                   web.channels.incoming:_IncomingChannel                          web.inbox:_Line
refusal_response                  web.channels.incoming:_response                                 web.inbox:_response
dead_key_response                 web.channels.incoming:_dead                                     web.inbox:_dead

# Publish/subscribe
Admin                             pubsub.admin:Admin                                              pubsub.admin:Admin
spawn_member                      pubsub.admin:_spawn                                             pubsub.admin:_spawn
subscribe                         pubsub.admin:_subscribe                                         pubsub.admin:_subscribe
unsubscribe                       pubsub.admin:_unsubscribe                                       pubsub.admin:_unsubscribe
close_member                      pubsub.admin:_close                                             pubsub.admin:_close
ignore_result                     pubsub.admin:_nothing                                           pubsub.admin:_nothing
forget_member                     pubsub.admin:_forget                                            pubsub.admin:_forget
EventReceiver                     pubsub.topics:EventReceiver                                     pubsub.topics:EventReceiver
Topic                             pubsub.topics:Topic                                             pubsub.topics:Topic
Topic.replay                      pubsub.topics:Topic._replay                                     _replay
Subscription                      pubsub.topics:Subscription                                      pubsub.topics:Subscription
destroy_after                     pubsub.topics:destroy                                           pubsub.topics:destroy
Batcher                           pubsub.subscribers:Batcher                                      pubsub.subscribers:Batcher
Batcher.destroy_file              pubsub.subscribers:Batcher._destroy_file                        _destroy_file
Batcher.check                     pubsub.subscribers:Batcher._check                               _check
SubscriberAgent                   pubsub.subscribers:SubscriberAgent                              pubsub.subscribers:SubscriberAgent
SubscriberAgent.read              pubsub.subscribers:SubscriberAgent._read                        _read
SubscriberAgent.offer             pubsub.subscribers:SubscriberAgent._offer                       _offer
SubscriberAgent.push_page         pubsub.subscribers:SubscriberAgent._push_page                   _push_page
SubscriberAgent.push_failed       pubsub.subscribers:SubscriberAgent._push_failed                 _push_failed
SubscriberAgent.push_next         pubsub.subscribers:SubscriberAgent._push_next                   _push_next
SubscriberAgent.pushed            pubsub.subscribers:SubscriberAgent._pushed                      _pushed

# Statuses and reports, which users may keep in a vat
Status                            vats.status:Status                                              vats.status:Status
HostInfo                          vats.status:HostInfo                                            vats.status:HostInfo
Waiting                           vats.status:Waiting                                             vats.status:Waiting
JobStatus                         flows.status.report:JobStatus                                   flows.status:JobStatus
NodeStatus                        flows.status.report:NodeStatus                                  flows.status:NodeStatus
WorkerStatus                      flows.status.report:WorkerStatus                                flows.status:WorkerStatus
JobReport                         streams.running.report:JobReport                                streams.report:JobReport
StageReport                       streams.running.report:StageReport                              streams.report:StageReport

# Users' classes inside collections
class_of_job                      shipping.codec:_class_of_job                                    base.shipping:_class_of_job
cache_again                       shipping.pickling:_cache_again                                  base.shipping:_cache_again
register_dispatch                 shipping.pickling:_register                                     base.shipping:_register
same                              shipping.hints:same                                             base.hints:same
make_alias                        shipping.hints:_alias                                           base.hints:_alias
fill_alias                        shipping.hints:_fill                                            base.hints:_fill
make_sentinel                     shipping.hints:_sentinel                                        base.hints:_sentinel
empty_class                       shipping.classes:empty_class
fill_class                        shipping.classes:fill_class
create_class                      shipping.classes:create_plain
create_enum                       shipping.enums:create
enum_member                       shipping.enums:find_member
combined_flags                    shipping.enums:combined_flags
create_struct                     shipping.structs:create
"""

_OLD_FIELDS: dict[str, dict[str, str | None]] = {
    "JobController": {"_ticket": "_run_number"},
    "Layout": {"gates": "waits_for", "way": "read_mode"},
    "WorkerVat": {
        "alarms": "timers",
        "tally": "counters",
        "_armed": "_timer_due",
        "_ringing": "_timer_work",
        "_ticking": "_timers_enabled",
    },
    "ReaderVat": {"_flights": "_turns_started", "_landings": "_turns_done"},
    "Outbox": {"_memo": "memo", "_tally": "_counters", "_worker": None},
    "Throttle": {"flying": "in_flight"},
    "KeyTimers": {"_order": None},
    "ServiceController": {"_door": "_entry", "_keepers": "_workers"},
    "ServiceEntry": {"_steward": "_controller"},
    "ProgramWorker": {"_idlers": "_idle_waiters"},
    "Revoker": {"_gate": "_proxy"},
    "Gateway": {"_inbox": "_incoming", "_links": "_outgoing"},
    "Keys": {"_gates": "_proxies"},
    "IncomingChannels": {"_lines": "_channels", "_office": "_gateway"},
    "IncomingChannel": {"news": "arrival"},
    "OutgoingChannels": {"_links": "_channels", "_office": "_gateway"},
}
"""By stored name: today's name for each attribute that a release stored under another, or None if
it is gone. The class must derive from `stored.HasOldFields`."""

# We never store what follows, but users may have pickled it: collectors, sources, sinks and
# streams. It is pickled by its path, so each path that a release had must still lead to it.
_OLD_MODULES = {
    "base.locations": "base.system.locations",
    "base.postgres": "base.system.postgres",
    "connectors.appending": "connectors.files.appending",
    "connectors.csv": "connectors.files.csv",
    "connectors.csv.cells": "connectors.files.csv.cells",
    "connectors.csv.layout": "connectors.files.csv.layout",
    "connectors.csv.sink": "connectors.files.csv.sink",
    "connectors.csv.source": "connectors.files.csv.source",
    "connectors.jsonl": "connectors.files.jsonl",
    "connectors.lines": "connectors.files.lines",
    "connectors.opening": "connectors.files.opening",
    "connectors.output": "connectors.files.output",
    "connectors.parquet": "connectors.files.parquet",
    "connectors.text": "connectors.files.text",
    "streams.collector": "streams.collecting.collector",
    "streams.collectors": "streams.collecting.standard",
    "streams.program": "streams.tasks.program",
    "streams.reductions": "streams.collecting.reductions",
    "streams.report": "streams.running.report",
    "web.app": "web.server.app",
    "web.dashboard": "monitoring.dashboard",
    "web.far": "web.client.references",
    "web.monitor": "monitoring.metrics",
}
_OLD_PATHS = {
    "base.postgres:Server": "base.system.postgres:PostgresServer",
    "connectors.csv.layout:Layout": "connectors.files.csv.layout:CsvLayout",
    "connectors.files:File": "connectors.files.finding:File",
    "connectors.files:FileSource": "connectors.files.finding:FileSource",
    "connectors.kafka.client:Settings": "connectors.kafka.client:KafkaSettings",
    "flows.layout:Deploying": "flows.context:Deploying",
    "flows.strategy:deal": "flows.routing:deal",
    "flows.strategy:scatter": "flows.routing:scatter",
    "programs.graph:Dataflow": "programs.compiled:Dataflow",
    "programs.graph:Gather": "programs.compiled:GatherSpec",
    "programs.graph:TaskElement": "programs.compiled:TaskElement",
    "streams.collection:Stored": "streams.collection:CollectionSource",
    "streams.pieces:FilePiece": "streams.planning.pieces:FilePiece",
    "streams.plan:Call": "streams.plan:CallStep",
    "streams.plan:Clock": "streams.plan:TimeSpec",
    "streams.plan:Collect": "streams.plan:CollectStep",
    "streams.plan:Concat": "streams.plan:ConcatStep",
    "streams.plan:Counted": "streams.plan:CountedStep",
    "streams.plan:Distinct": "streams.plan:DistinctStep",
    "streams.plan:Filter": "streams.plan:FilterStep",
    "streams.plan:FlatMap": "streams.plan:FlatMapStep",
    "streams.plan:Join": "streams.plan:JoinStep",
    "streams.plan:Limit": "streams.plan:LimitStep",
    "streams.plan:Lookup": "streams.plan:LookupStep",
    "streams.plan:Map": "streams.plan:MapStep",
    "streams.plan:MapBatches": "streams.plan:MapBatchesStep",
    "streams.plan:Peek": "streams.plan:PeekStep",
    "streams.plan:Repartition": "streams.plan:RepartitionStep",
    "streams.plan:Skip": "streams.plan:SkipStep",
    "streams.plan:Sorted": "streams.plan:SortedStep",
    "streams.plan:StatefulMap": "streams.plan:StatefulMapStep",
    "streams.plan:Tee": "streams.plan:TeeStep",
    "streams.plan:TimedJoin": "streams.plan:TimedJoinStep",
    "streams.plan:Windowed": "streams.plan:WindowedStep",
    "streams.plan:WithEngine": "streams.plan:WithEngineStep",
    "web.server:Server": "web.server.serving:Server",
    "web.server:serve": "web.server.serving:serve",
}


def install() -> None:
    rows, moved = [], dict(_OLD_PATHS)
    for line in _TABLE.splitlines():
        if line and not line.startswith("#"):
            name, path, *older = line.split()
            format_1 = older[0] if older else None
            if format_1 is not None and ":" in format_1:
                if format_1 != path:
                    moved[format_1] = path
                format_1 = f"anabranch.{format_1}"
            rows.append(stored.StoredName(stored.PREFIX + name, f"anabranch.{path}", format_1))
    stored.install(rows, {stored.PREFIX + name: own for name, own in _OLD_FIELDS.items()})
    old_imports.install(_in_full(_OLD_MODULES), _in_full(moved))


def _in_full(paths: dict[str, str]) -> dict[str, str]:
    return {f"anabranch.{old}": f"anabranch.{new}" for old, new in paths.items()}
