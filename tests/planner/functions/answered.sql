-- No table, or only replicated ones.
SELECT last_day('2024-02-03'), slug('A1b'), fib(7), me(), beta(), in_eur(2, 'usd'), biggest(1, 3, 2)
SELECT id, last_day(placed), 2 ## 'usd' FROM orders WHERE fib(id % 6) > 1 AND beta()
SELECT slug(last, sep => '_'), count(*), fib(count(*)::int) FROM customers GROUP BY 1 ORDER BY fib(count(*)::int), 1
SELECT c.full_name, full_name(c), (c).full_name, field(c, 'last') FROM customers c
SELECT in_eur(sum(total), 'gbp'), add_up(total) FROM orders HAVING in_eur(sum(total), 'usd') > 0
SELECT p.name, in_eur(o.total, c.code) FROM orders o JOIN products p ON p.id = o.product_id JOIN customers c ON c.id = o.customer_id
SELECT o.id, p.id FROM orders o JOIN products p ON fib(p.id) = o.id
SELECT r.code, count(c.id) FROM codes() r LEFT JOIN customers c USING (code) GROUP BY 1
SELECT day, count(o.id) FROM days(5) LEFT JOIN orders o ON o.product_id = twice GROUP BY 1
SELECT id, d.* FROM customers, days(id % 3) d
SELECT id, fib((rank() OVER (ORDER BY id))::int) FROM customers ORDER BY id LIMIT fib(5)
SELECT spent(first), spent('abc') FROM customers
-- The rows of one key: a constant, or the row's own.
SELECT spent(4), balance(4), is_big(4)
SELECT spent(4), spent(5), balance(6), balance(99), balance(NULL), is_big(), my_orders()
SELECT balance(p_until => '2024-01-09', p_customer => 2)
SELECT * FROM orders_of(5)
SELECT * FROM history(5)
SELECT history(5)
SELECT * FROM balance(5)
SELECT h.nth, p.name FROM history(5) h JOIN products p ON p.id = h.nth
SELECT * FROM history(4) a, history(5) b
SELECT id, spent(id), balance(id), c.order_count, is_big(id) FROM customers c
SELECT id, balance(id) FROM customers WHERE id = 7
SELECT id, balance(7) FROM orders WHERE customer_id = 7
SELECT id, balance(7), spent(8) FROM orders
SELECT id FROM customers WHERE is_big(id) ORDER BY balance(id) DESC, id LIMIT 3
SELECT is_big(id), count(*), sum(balance(id)) FROM customers GROUP BY 1
SELECT customer_id, balance(customer_id), count(*) FROM orders GROUP BY 1
SELECT id, balance(id), rank() OVER (ORDER BY balance(id), id) FROM customers
SELECT DISTINCT is_big(customer_id) FROM paid
SELECT c.id, h.* FROM customers c, history(c.id) h
SELECT c.id, o.id FROM customers c LEFT JOIN orders_of(c.id) o ON o.total > 30
SELECT id, item_total(id) FROM orders
SELECT id, item_total(id) FROM orders WHERE customer_id = 3
WITH c AS (SELECT id AS who FROM customers) SELECT who, balance(who) FROM c
-- The rows of one key, which lie elsewhere.
SELECT id, product_name(product_id) FROM orders
SELECT id, product_name(product_id) FROM orders WHERE customer_id = 2
SELECT id, balance(referrer), spent(referrer), spent(id + 1) FROM customers
SELECT product_name(product_id), count(*) FROM orders GROUP BY product_name(product_id)
SELECT product_id, product_name(product_id), count(*) FROM orders GROUP BY 1
SELECT balance(max(id)), spent(min(id)) FROM customers
SELECT g, balance(g), spent(g) FROM generate_series(0, 5) g
SELECT p.name, balance(o.customer_id) FROM orders o JOIN products p ON p.id = o.product_id
SELECT p.name, balance(o.customer_id) FROM products p LEFT JOIN orders o ON p.id = o.id * 2
SELECT id FROM orders WHERE product_name(product_id) = 'p3'
SELECT c.id, o.id FROM customers c, orders_of(c.referrer) o
-- One query over all the shards.
SELECT revenue(), sold(3), latest(2), latest(NULL)
SELECT * FROM revenue()
SELECT id, sold(id), latest(id) FROM products
SELECT id, sold(product_id), latest(product_id) FROM orders WHERE total > revenue() / 30
SELECT sold(id), count(*) FROM products GROUP BY sold(id)
SELECT * FROM best(3)
SELECT c.full_name, b.amount FROM best(3) b JOIN customers c ON c.id = b.who
SELECT id, full_name(n) FROM named('l1') n
SELECT x, count(*) FROM named('l%') AS n (x) GROUP BY 1
SELECT id, customers.referred FROM customers
SELECT of_all(3)
SELECT id FROM orders WHERE id IN (SELECT orders_with(3))
-- Keys that are followed through a grouped view, EXECUTE, a primary key, a row and a recursion.
SELECT id, total_of(id), counted(id), nested(id, 2), nested(3, 1) FROM customers
SELECT id, buyer(id), buyer(7) FROM orders
SELECT o.id, o.summary, p.name FROM orders o JOIN products p ON p.id = o.product_id
SELECT rounded()
-- Above groups and windows that span the shards.
SELECT customer_id, balance(customer_id), sum(total) / sum(sum(total)) OVER () FROM orders GROUP BY 1
SELECT customer_id, state, balance(customer_id) FROM orders GROUP BY ROLLUP (1, 2)
SELECT id, balance(id), product_name(referrer), rank() OVER (ORDER BY last) FROM customers
SELECT id, (SELECT count(*) FROM history(id)) FROM customers ORDER BY 2, 1
