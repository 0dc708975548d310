"""The host's web server, on a free port of the loopback, which it prints."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import execution
from aiohttp import web


class PromptServer:
    instance = None

    def __init__(self):
        PromptServer.instance = self
        self.routes, self._sockets = web.RouteTableDef(), set()
        self._loop, self._worker = asyncio.get_running_loop(), ThreadPoolExecutor(1)
        self._executor = execution.PromptExecutor()

    def send_sync(self, event, data):
        for socket in list(self._sockets):
            asyncio.run_coroutine_threadsafe(socket.send_json({"type": event, "data": data}), self._loop)

    async def _socket(self, request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        self._sockets.add(socket)
        await socket.receive()
        self._sockets.remove(socket)
        return socket

    async def _prompt(self, request):
        body = await request.json()
        made = await self._loop.run_in_executor(
            self._worker, self._executor.execute, body["node"], body.get("text", "")
        )
        return web.json_response({"sum": None if made is None else str(made.double().sum().item())})

    async def serve(self, web_folders):
        async def extensions(request):
            scripts = ((name, Path(folder).glob("*.js")) for name, folder in web_folders.items())
            return web.json_response(
                [f"/extensions/{name}/{f.name}" for name, files in scripts for f in files]
            )

        app = web.Application()
        app.add_routes([*self.routes, web.get("/ws", self._socket), web.post("/prompt", self._prompt)])
        app.add_routes([web.get("/extensions", extensions)])
        app.add_routes([web.static(f"/extensions/{name}", folder) for name, folder in web_folders.items()])
        app.add_routes([web.static("/", Path(__file__).with_name("web"))])
        runner = web.AppRunner(app)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        print(runner.addresses[0][1], flush=True)
        await asyncio.Event().wait()
