-- Columns that depend on a primary key, in grouping sets
SELECT k, s, a, count(*) FROM t GROUP BY GROUPING SETS ((k), (k, a))
SELECT k, s, a, b, count(*) FROM t GROUP BY k, CUBE(a, b)
SELECT k, a + 1, a FROM t GROUP BY k, ROLLUP(a + 1)
SELECT k, s FROM t GROUP BY ROLLUP(k)
SELECT k, s FROM t GROUP BY (k, a)
SELECT k, j::text, p::text, ja::text FROM t GROUP BY GROUPING SETS ((k), (k, a))
SELECT t.k, t.s, t.a, count(*) FROM t JOIN e ON e.src = t.a GROUP BY GROUPING SETS ((t.k, t.a), (t.k, e.dst))
SELECT id, name, b, count(*) FROM t JOIN r ON id = a GROUP BY DISTINCT id, ROLLUP(b, name), ROLLUP(b)
SELECT k, s FROM t GROUP BY 1, ROLLUP(2)
SELECT k, s FROM t GROUP BY GROUPING SETS ((1, a), (1))
SELECT k, grouping(s), s FROM t GROUP BY k
SELECT k, j::text FROM t GROUP BY k, ROLLUP(j::text)
SELECT k, m, v, x, tv FROM t GROUP BY k, ROLLUP(a)
-- Types that only hash, beside types that only sort
SELECT x, m, sum(a), grouping(x, m) FROM t GROUP BY GROUPING SETS ((x), (m), ())
SELECT x, v, count(*) FROM t GROUP BY GROUPING SETS ((x, a), (v, a))
SELECT x, m, count(*) FROM t JOIN e ON src = a GROUP BY GROUPING SETS ((x), (m))
SELECT ARRAY[x], m, count(*) FROM t GROUP BY GROUPING SETS ((1), (m))
SELECT k, x, count(*) FROM t GROUP BY k, ROLLUP(m)
-- CYCLE and SEARCH
WITH RECURSIVE w(a,b) AS (SELECT src,dst FROM e WHERE k=1 UNION ALL SELECT src,dst FROM e JOIN w ON src=b) CYCLE a SET c TO date '2020-01-01' DEFAULT date '2021-01-01' USING p SELECT c FROM w
WITH RECURSIVE w(i) AS (SELECT 1 UNION ALL SELECT dst FROM w, e WHERE src = i) CYCLE i SET c TO char 'y' DEFAULT varchar(3) 'n' USING pa SELECT i,c FROM w
WITH RECURSIVE w(i) AS (SELECT 1 UNION ALL SELECT dst FROM w, e WHERE src = i) CYCLE i SET c TO interval '1' day DEFAULT interval '2 h' USING pa SELECT i,c FROM w
WITH RECURSIVE w(i) AS (SELECT 1 UNION ALL SELECT dst FROM w, e WHERE src = i) CYCLE i SET c TO point '(1,1)' DEFAULT point '(0,0)' USING pa SELECT i FROM w
WITH RECURSIVE w(a,b) AS (SELECT src,dst FROM e WHERE k=1 UNION ALL SELECT src,dst FROM e JOIN w ON src=b) CYCLE a, b SET c TO 'Y' DEFAULT 'N' USING p SELECT a,b,c,p::text FROM w ORDER BY p
WITH RECURSIVE w(a,b) AS (SELECT src,dst FROM e WHERE k=1 UNION ALL SELECT src,dst FROM e JOIN w ON src=b) SEARCH DEPTH FIRST BY a, b SET o CYCLE a SET c USING p SELECT * FROM w ORDER BY o
WITH RECURSIVE w(i) AS (SELECT 1 UNION ALL SELECT i % 3 + 1 FROM w) CYCLE i SET c USING pa SELECT i, c, s FROM w JOIN t ON k = i ORDER BY pa
SELECT * FROM cycled
TABLE marked
TABLE dated
TABLE signed
-- VALUES with a star, and tables of no columns
SELECT * FROM z, LATERAL (VALUES (z.*)) v
SELECT v.* FROM z n, LATERAL (VALUES (n.*, 1)) v
SELECT v.* FROM z n LEFT JOIN LATERAL (VALUES (n.*), (n.*)) v ON true
SELECT v.* FROM e n, LATERAL (VALUES (n.*)) v
SELECT v.column2, count(*) FROM e n, LATERAL (VALUES (n.*), (1,2,3)) v GROUP BY 1
SELECT v.* FROM e n, LATERAL (VALUES ((n).*)) v
SELECT count(*) FROM z n, LATERAL (VALUES (n.*), (n.*) LIMIT 1) v
SELECT (VALUES (z.*, 1)) FROM z
SELECT k FROM e n WHERE (k, src, dst) IN (VALUES (n.*))
SELECT DISTINCT * FROM z
SELECT * FROM z UNION SELECT * FROM z
SELECT * FROM z a, z b
-- HAVING alone
SELECT 1 FROM t WHERE 1/(k - k) = 1 HAVING 1 < 2
SELECT 1 FROM t WHERE 1/(k - k) = 1 GROUP BY GROUPING SETS ((), ())
SELECT 1 FROM t JOIN e ON 1/(t.k - t.k) = e.k HAVING 1 < 2
SELECT 1 FROM (SELECT 1/(k-k) FROM t) q HAVING true
SELECT 1 FROM t, e WHERE 1/(t.k - t.k) = 1 HAVING EXISTS (SELECT count(*) FROM e)
SELECT 1 FROM nothing HAVING true
SELECT k FROM t HAVING true
SELECT k, (SELECT dst FROM t WHERE a = src HAVING dst > 2) FROM e
-- WITH ORDINALITY
SELECT * FROM numbered WHERE i = 2 ORDER BY k
SELECT * FROM records
SELECT * FROM zipped
SELECT * FROM unnamed a JOIN unnamed b ON a.u = b.k
TABLE several
TABLE defined
TABLE joined
-- What is volatile is computed as often as on one server
SELECT count(DISTINCT y) FROM t, random() y
SELECT count(DISTINCT y) FROM t LEFT JOIN random() y ON true
SELECT count(DISTINCT y) FROM t, unnest(ARRAY[random(), random()]) y
SELECT count(DISTINCT y) FROM t, unnest(ARRAY[random() + k]) y
SELECT count(DISTINCT y) FROM t, r, unnest(ARRAY[random() + id]) y
SELECT count(DISTINCT y) FROM t, now() y
SELECT count(DISTINCT "current_timestamp") FROM t, current_timestamp
SELECT count(DISTINCT now) FROM t, ROWS FROM (now(), generate_series(1,1))
SELECT count(DISTINCT y) FROM t, generate_series(now(), now() + '1 h', '1 h') y
SELECT count(DISTINCT y) FROM t, XMLTABLE('/a' PASSING xmlelement(name a, random()) COLUMNS y text PATH '.') q
SELECT count(DISTINCT lucky.x) FROM t, lucky
SELECT count(*) FROM (SELECT k, y FROM t, random() y ORDER BY k) q GROUP BY y
SELECT count(*) FROM (SELECT random() y, random() w FROM t GROUP BY 1, 2) q WHERE y = w
SELECT sum(random()) = sum(random()) FROM t
SELECT stddev((1e6 * (k - k + 1) + random())::numeric) < 1 FROM t
SELECT avg(7) FILTER (WHERE random() < 0.5)::int FROM t, generate_series(1, 50)
SELECT count(DISTINCT y) FROM t, (SELECT string_agg(name, '') y FROM r) q
SELECT 1 AS c0, string_agg(s, '' ORDER BY k) FROM t GROUP BY c0
SELECT a % 2 AS c1, max(b), string_agg(s, '' ORDER BY k) FROM t GROUP BY ROLLUP (c1)
WITH RECURSIVE w(n) AS (SELECT min(k) FROM y UNION SELECT dst FROM y JOIN w ON n = src), y AS (TABLE e) SELECT * FROM w, y
SELECT k, (SELECT _rows.c0 + t.k FROM (SELECT 100 AS c0) _rows), rank() OVER (ORDER BY k) FROM t
SELECT k, s::pg_catalog.bpchar, '{abc}'::pg_catalog.bpchar[], x.a FROM t, json_to_record('{"a": "xyz"}') AS x(a pg_catalog.bpchar)
