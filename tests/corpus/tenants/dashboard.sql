-- Groups, by keys and by other columns.
SELECT user_id, count(*), sum(total) FROM orders GROUP BY 1
SELECT status, count(*), sum(total) FROM orders GROUP BY status
SELECT agent_id, count(*) FROM orders GROUP BY agent_id
SELECT agent_id, status, user_id, max(total) FROM orders GROUP BY 1, 2, 3
SELECT country, count(*) FROM users GROUP BY 1
SELECT line, sum(quantity) FROM items GROUP BY 1
SELECT count(*) FROM orders GROUP BY user_id HAVING sum(total) > 400
SELECT user_id, sum(total) AS s FROM orders GROUP BY 1 ORDER BY s DESC, max(total) LIMIT 4
SELECT u.id, u.name, count(o.id) FROM users u LEFT JOIN orders o ON o.user_id = u.id GROUP BY u.id
SELECT o.status, o.agent_id, count(*) FROM users u LEFT JOIN orders o ON o.user_id = u.id GROUP BY 1, 2
SELECT o.id, count(*) FROM users u LEFT JOIN orders o ON o.user_id = u.id AND total > 200 GROUP BY 1
SELECT coalesce(agent_id, 0) AS id, count(*) FROM orders GROUP BY 1
SELECT count(*) FROM orders GROUP BY 'user ' || user_id::text
SELECT status, user_id, count(*), grouping(status, user_id) FROM orders GROUP BY ROLLUP (status, user_id)
SELECT agent_id, user_id, count(DISTINCT id) FROM orders GROUP BY CUBE (agent_id, user_id)
SELECT avg(n) FROM (SELECT count(*) AS n FROM orders GROUP BY user_id) t
SELECT n, count(*) FROM (SELECT user_id, count(*) AS n FROM orders GROUP BY 1) t GROUP BY 1
-- DISTINCT.
SELECT DISTINCT user_id FROM orders
SELECT DISTINCT agent_id FROM orders
SELECT DISTINCT status FROM orders
SELECT DISTINCT user_id, status FROM orders ORDER BY status, user_id DESC LIMIT 9
SELECT DISTINCT u.* FROM users u JOIN orders o ON o.user_id = u.id ORDER BY u.name LIMIT 5
SELECT count(*) FROM (SELECT DISTINCT agent_id, status FROM orders) t
SELECT DISTINCT count(*) FROM orders GROUP BY user_id
SELECT DISTINCT user_id FROM orders GROUP BY user_id, status
SELECT DISTINCT ON (user_id) user_id, total FROM orders ORDER BY user_id, total DESC
SELECT sum(total) FROM (SELECT DISTINCT ON (agent_id) total FROM orders ORDER BY agent_id, total) t
SELECT DISTINCT ON (status) status, id FROM orders ORDER BY status, total
SELECT count(DISTINCT user_id), count(DISTINCT agent_id), count(DISTINCT status), count(*) FROM orders
SELECT day, count(DISTINCT user_id) FILTER (WHERE status = 1) FROM orders GROUP BY 1
SELECT count(DISTINCT CASE WHEN total > 150 THEN user_id END), count(DISTINCT (user_id, day)) FROM orders
SELECT agent_id, count(DISTINCT user_id) FROM orders GROUP BY 1
SELECT user_id, cardinality(array_agg(DISTINCT id)) FROM orders GROUP BY 1
SELECT category, count(DISTINCT o.user_id) FROM products p JOIN items i ON i.product_id = p.id JOIN orders o ON o.id = i.order_id GROUP BY 1
-- Windows.
SELECT id, row_number() OVER (PARTITION BY user_id ORDER BY total) FROM orders
SELECT id, sum(total) OVER w, rank() OVER (w ORDER BY total) FROM orders WINDOW w AS (PARTITION BY agent_id)
SELECT id, rank() OVER (PARTITION BY status ORDER BY total), count(*) OVER () FROM orders
SELECT user_id, rank() OVER (ORDER BY sum(total)) FROM orders GROUP BY 1
SELECT user_id, status, sum(count(*)) OVER (PARTITION BY user_id) FROM orders GROUP BY 1, 2
SELECT name, total FROM users u JOIN (SELECT user_id, total, rank() OVER (ORDER BY total) AS r FROM orders) t ON t.user_id = u.id WHERE r <= 5
-- Joins.
SELECT name, total FROM users, orders WHERE user_id = users.id
SELECT name, quantity FROM users u, items i, orders o WHERE o.user_id = u.id AND i.order_id = o.id
SELECT u.name, b.name FROM users u LEFT JOIN users b ON b.id = u.boss_id
SELECT name, total, quantity FROM users u LEFT JOIN orders o ON o.user_id = u.id LEFT JOIN items i ON i.order_id = o.id
SELECT name, total FROM orders o RIGHT JOIN users u ON o.agent_id = u.id
SELECT name, total, quantity FROM users u FULL JOIN orders o ON o.agent_id = u.id LEFT JOIN items i ON i.order_id = o.id
SELECT region, count(o.id) FROM countries c LEFT JOIN users u ON u.country = c.code LEFT JOIN orders o ON o.user_id = u.id GROUP BY 1
SELECT region, sum(total) FROM orders o JOIN users u ON u.id = o.user_id JOIN countries c ON c.code = u.country GROUP BY 1
SELECT * FROM orders JOIN spending USING (user_id)
SELECT user_id, spent, n FROM spending FULL JOIN (SELECT agent_id AS user_id, count(*) AS n FROM orders GROUP BY 1) a USING (user_id)
SELECT * FROM (SELECT id AS order_id, total FROM orders) o NATURAL JOIN items
SELECT name, spent FROM users u LEFT JOIN spending s ON s.user_id = u.id ORDER BY spent NULLS LAST, name LIMIT 7
SELECT o.id, o.total - d.mean FROM orders o JOIN (SELECT day, avg(total) AS mean FROM orders GROUP BY 1) d ON d.day = o.day
SELECT o.id FROM orders o, best WHERE o.total = best.total
SELECT d::date, count(o.id), count(DISTINCT user_id) FROM generate_series('2029-12-31'::date, '2030-01-05', '1 day') d LEFT JOIN orders o ON o.day = d GROUP BY 1
SELECT name, n FROM users u JOIN (SELECT user_id, count(*) AS n FROM visits GROUP BY 1) v ON v.user_id = u.id
SELECT name, total FROM (SELECT * FROM orders ORDER BY total DESC LIMIT 5) o JOIN users u ON u.id = o.user_id
SELECT u.name, l.total FROM users u LEFT JOIN LATERAL (SELECT total FROM orders WHERE user_id = u.id ORDER BY total LIMIT 2) l ON true
SELECT u.name, l.n FROM users u, LATERAL (SELECT count(*) AS n FROM orders o JOIN items i ON i.order_id = o.id WHERE user_id = u.id) l
SELECT l.agent_id, count(*) FROM users u, LATERAL (SELECT agent_id FROM orders WHERE user_id = u.id) l GROUP BY 1
-- Subqueries.
SELECT name FROM users WHERE id IN (SELECT user_id FROM orders WHERE total > 250)
SELECT name FROM users WHERE id NOT IN (SELECT user_id FROM orders WHERE total > 150)
SELECT name FROM users WHERE id <> ALL (SELECT agent_id FROM orders WHERE agent_id IS NOT NULL AND status = 1)
SELECT name FROM users WHERE id IN (SELECT DISTINCT user_id FROM visits)
SELECT name FROM users WHERE id = ANY (ARRAY(SELECT user_id FROM orders WHERE status = 2))
SELECT name, id IN (SELECT user_id FROM orders GROUP BY 1 HAVING count(*) > 3) FROM users
SELECT name FROM users WHERE id IN (SELECT user_id FROM orders ORDER BY total LIMIT 3)
SELECT total FROM orders WHERE day IN (SELECT day FROM orders GROUP BY 1 ORDER BY sum(total) LIMIT 2)
SELECT code FROM countries WHERE code NOT IN (SELECT country FROM users WHERE country IS NOT NULL)
SELECT name FROM users u WHERE EXISTS (SELECT FROM orders o WHERE o.user_id = u.id AND EXISTS (SELECT FROM items WHERE order_id = o.id AND quantity = 4))
SELECT name FROM users u WHERE NOT EXISTS (SELECT FROM orders WHERE user_id = u.id OR agent_id = u.id)
SELECT count(*) FROM users WHERE EXISTS (SELECT FROM orders WHERE total = (SELECT max(total) FROM orders))
SELECT id FROM orders WHERE total > (SELECT avg(total) FROM orders)
SELECT id FROM orders o WHERE total > (SELECT avg(total) FROM orders WHERE status = o.status)
SELECT id FROM orders o WHERE total > (SELECT avg(total) FROM orders WHERE user_id = o.user_id)
SELECT id, (SELECT count(*) FROM orders p WHERE p.day = o.day AND p.id <> o.id) FROM orders o
SELECT name, (SELECT count(*) FROM visits WHERE user_id = users.id), (SELECT count(*) FROM users) FROM users
SELECT name, (SELECT count(DISTINCT product_id) FROM items i JOIN orders o ON o.id = i.order_id WHERE o.user_id = u.id) FROM users u
SELECT user_id, (SELECT name FROM users WHERE id = user_id), count(*) FROM orders GROUP BY 1
SELECT agent_id, (SELECT name FROM users WHERE id = agent_id), count(*) FROM orders GROUP BY 1
SELECT (SELECT plan FROM users WHERE id = user_id), count(*) FROM orders GROUP BY 1
SELECT status, sum((SELECT plan FROM users WHERE id = user_id)) FROM orders GROUP BY 1 HAVING count(*) > (SELECT count(*) / 8 FROM orders)
SELECT total FROM orders WHERE user_id = (SELECT id FROM users ORDER BY name LIMIT 1)
SELECT total FROM orders WHERE user_id = (SELECT user_id FROM orders WHERE total = (SELECT min(total) FROM orders))
SELECT count(*) FROM orders WHERE user_id <> (SELECT user_id FROM orders ORDER BY total LIMIT 1)
SELECT (SELECT count(DISTINCT user_id) FROM orders) * 100 / (SELECT count(*) FROM users)
SELECT json_array_length(json_agg(t)) FROM (SELECT user_id, count(*) FROM orders GROUP BY 1) t
SELECT name, (SELECT count(*) FROM orders WHERE agent_id IS NOT DISTINCT FROM u.boss_id) FROM users u
SELECT count(DISTINCT x) FROM (SELECT (SELECT agent_id FROM orders WHERE user_id = u.id ORDER BY total LIMIT 1) x FROM users u) t
SELECT count(*) FROM (SELECT max(agent_id) AS m FROM orders GROUP BY user_id) t GROUP BY m
SELECT total FROM orders WHERE id IN (SELECT max(id) FROM orders GROUP BY user_id)
-- Common table expressions and set operations.
WITH s AS (SELECT user_id, sum(total) AS t FROM orders GROUP BY 1) SELECT name, t FROM users JOIN s ON user_id = id WHERE t > (SELECT avg(t) FROM s)
WITH a (x_id, d) AS (SELECT DISTINCT user_id, day FROM orders) SELECT a.d, count(b.x_id) FROM a LEFT JOIN a b ON b.x_id = a.x_id AND b.d = a.d + 1 GROUP BY 1
WITH f AS (SELECT user_id, min(day) AS first FROM orders GROUP BY 1), c AS (SELECT first, o.day - first AS age, o.user_id FROM f JOIN orders o USING (user_id)) SELECT first, age, count(DISTINCT user_id) FROM c GROUP BY 1, 2
WITH RECURSIVE t AS (SELECT id, 0 AS depth FROM users WHERE boss_id IS NULL UNION ALL SELECT u.id, depth + 1 FROM users u JOIN t ON u.boss_id = t.id) SELECT * FROM t
WITH RECURSIVE t (id) AS (SELECT boss_id FROM users WHERE plan = 1 AND boss_id > 0 UNION SELECT boss_id FROM users JOIN t USING (id) WHERE boss_id > 0) SELECT name FROM users WHERE id IN (TABLE t)
SELECT user_id FROM orders UNION SELECT agent_id FROM orders
SELECT status FROM orders UNION SELECT plan FROM users
SELECT id FROM users EXCEPT SELECT user_id FROM orders WHERE total > 100 ORDER BY 1
SELECT user_id FROM visits INTERSECT ALL SELECT user_id FROM orders WHERE status = 1
SELECT count(*) FROM (SELECT user_id, 1 FROM orders UNION SELECT id, NULL FROM users) t
SELECT name, count(*) FROM (SELECT user_id FROM orders UNION ALL SELECT user_id FROM visits) e JOIN users ON id = user_id GROUP BY 1
SELECT user_id, sum(n) FROM (SELECT user_id, total AS n FROM orders UNION ALL SELECT agent_id, 1 FROM orders UNION ALL SELECT NULL, 5) e GROUP BY 1
SELECT name FROM users WHERE id IN (SELECT user_id FROM orders WHERE total < 30 UNION SELECT agent_id FROM orders WHERE total > 270)
-- As Django writes them.
SELECT "users"."id", "users"."name", COUNT(DISTINCT "orders"."id") AS "n" FROM "users" LEFT OUTER JOIN "orders" ON ("users"."id" = "orders"."user_id") GROUP BY "users"."id" HAVING COUNT(DISTINCT "orders"."id") > 1 ORDER BY "users"."name" ASC LIMIT 5 OFFSET 2
SELECT COUNT(*) FROM (SELECT DISTINCT "users"."id" AS "col1", "users"."name" AS "col2" FROM "users" INNER JOIN "orders" ON ("users"."id" = "orders"."user_id") WHERE "orders"."status" = 1) subquery
SELECT "users"."id" FROM "users" WHERE NOT (EXISTS(SELECT 1 AS "a" FROM "orders" U1 WHERE (U1."status" = 1 AND U1."user_id" = ("users"."id")) LIMIT 1))
SELECT "users"."id", (SELECT U0."total" FROM "orders" U0 WHERE U0."user_id" = ("users"."id") ORDER BY U0."total" DESC LIMIT 1) AS "top", COUNT("visits"."page") FROM "users" LEFT OUTER JOIN "visits" ON ("users"."id" = "visits"."user_id") GROUP BY "users"."id", (SELECT U0."total" FROM "orders" U0 WHERE U0."user_id" = ("users"."id") ORDER BY U0."total" DESC LIMIT 1)
SELECT "users"."id", (SELECT SUM(U0."total") FROM "orders" U0 WHERE U0."user_id" = ("users"."id") GROUP BY U0."user_id") FROM "users" ORDER BY "users"."id" LIMIT 8
-- Ids that come from a subquery of an outer row, a window or a function.
SELECT name, (SELECT count(*) FROM items WHERE order_id NOT IN (SELECT id FROM orders WHERE user_id = u.id)) FROM users u
SELECT name, (SELECT count(*) FROM items WHERE order_id = (SELECT max(id) FROM orders WHERE user_id = u.id)) FROM users u
SELECT name, (SELECT count(*) FROM items WHERE order_id <> (SELECT id FROM orders WHERE user_id = u.id ORDER BY total LIMIT 1)) FROM users u
SELECT name, (SELECT count(*) FROM products WHERE id IN (SELECT product_id FROM items WHERE order_id IN (SELECT id FROM orders WHERE user_id = u.id))) FROM users u
SELECT name, (SELECT count(*) FROM items JOIN (SELECT max(id) id FROM orders WHERE user_id = u.id) o ON o.id = order_id) FROM users u
SELECT count(DISTINCT m) FROM (SELECT (SELECT max(id) FROM orders WHERE user_id = u.id) m FROM users u) s
SELECT count(*) FROM (SELECT DISTINCT first_value(id) OVER (PARTITION BY user_id ORDER BY total) p FROM orders) s
SELECT count(*) FROM (SELECT DISTINCT least(user_id, agent_id), greatest(user_id, agent_id) FROM orders) s
