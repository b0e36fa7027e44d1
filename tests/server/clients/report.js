// Prints what node's pg sees of one script. Its argument is a DSN.
const { Client } = require("pg");
const Cursor = require("pg-cursor");

async function main() {
  const client = new Client({ connectionString: process.argv[2], statement_timeout: 20000 });
  const show = async (...query) => {
    const results = await client.query(...query).catch((error) => ({ command: error.code }));
    for (const one of [results].flat()) console.log(one.command, one.rowCount, one.rows);
  };
  client.on("notice", (notice) => console.log(notice.severity, notice.message));
  await client.connect();
  await show("INSERT INTO t SELECT g, g FROM generate_series(9, 40) g; SELECT count(*) FROM t");
  for (const key of [1, 2, "x", null]) {
    await show({ name: "find", text: "SELECT * FROM t WHERE k = $1", values: [key] });
  }
  await show("SELECT array_agg(k ORDER BY k) FROM t WHERE k = ANY ($1)", [[1, 2, 3]]);
  await show("COMMIT");
  for (const [sql, reads] of [
    ["SELECT k FROM t WHERE k > $1 ORDER BY k", 5],
    ["SELECT k FROM t WHERE k > $1 ORDER BY k", 1],
    ["UPDATE t SET a = 0 WHERE k > $1 RETURNING a", 1],
    ["SELECT 1 / (k - $1 - 5) FROM t ORDER BY 1", 1],
  ]) {
    const cursor = client.query(new Cursor(sql, [10]));
    for (let n = 0; n < reads; n++) console.log(await cursor.read(10).catch((error) => error.code));
    await cursor.close();
    await show("SELECT sum(a) FROM t");
  }
  await client.end();
}

main();
