from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health, health_pb2_grpc


def echo(messages, context):
    yield from messages
    context.abort(grpc.StatusCode.DATA_LOSS, "in the trailers")


server = grpc.server(ThreadPoolExecutor())
health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
methods = {"Echo": grpc.stream_stream_rpc_method_handler(echo)}
server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test.Echo", methods)])
server.add_insecure_port("127.0.0.1:50051")
server.start()
server.wait_for_termination()
