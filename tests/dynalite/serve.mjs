// Serves an empty dynalite from memory on a free loopback port, and prints that port.
import dynalite from "dynalite";

const server = dynalite({ createTableMs: 0, deleteTableMs: 0 });
server.listen(0, "127.0.0.1", () => console.log(server.address().port));
// The pipe closes however the tests end, so the server cannot outlive them.
process.stdin.on("end", () => process.exit()).resume();
