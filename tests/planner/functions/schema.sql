-- A shop whose logic is in its functions. `owns` is true of the keys that a database is to hold.
DROP SCHEMA IF EXISTS private CASCADE; CREATE SCHEMA private;
CREATE TYPE state AS ENUM ('new', 'paid', 'void');
CREATE TABLE rates (code text PRIMARY KEY, rate numeric(6, 3));
INSERT INTO rates VALUES ('eur', 1), ('usd', 0.9), ('gbp', 1.2);
CREATE TABLE private.flags (name text PRIMARY KEY, is_on bool);
INSERT INTO private.flags VALUES ('beta', true);
CREATE TABLE customers (id int PRIMARY KEY, first text, last varchar(20), code text, referrer int);
INSERT INTO customers SELECT g, 'f' || g, 'l' || g % 4, (ARRAY['eur', 'usd', 'gbp'])[1 + g % 5], nullif(g / 2, 0)
    FROM generate_series(1, 12) g WHERE owns(g);
CREATE TABLE orders (
    id int PRIMARY KEY, customer_id int NOT NULL REFERENCES customers, total numeric(8, 2), state state,
    product_id int, placed date);
INSERT INTO orders SELECT g, 1 + g % 10, g * 1.5, (enum_range(NULL::state))[1 + g % 3], 1 + g % 7, '2024-01-01'::date + g
    FROM generate_series(1, 40) g WHERE owns(1 + g % 10);
CREATE TABLE items (order_id int NOT NULL REFERENCES orders, n int, price int);
INSERT INTO items SELECT id, n, id + n FROM orders, generate_series(1, 3) n WHERE n <= id % 4;
CREATE TABLE products (id int PRIMARY KEY, name text);
INSERT INTO products SELECT g, 'p' || g FROM generate_series(1, 7) g WHERE owns(g);
CREATE TABLE visits (customer_id int, note text);
CREATE VIEW paid AS SELECT * FROM orders WHERE state = 'paid';

-- These read no table.
CREATE FUNCTION last_day(date) RETURNS date STRICT LANGUAGE sql
    AS $$ SELECT (date_trunc('month', $1) + interval '1 month - 1 day')::date $$;
CREATE FUNCTION slug(t text, sep text DEFAULT '-') RETURNS text LANGUAGE plpgsql AS $$
DECLARE parts text[] := '{}'; word text; kind public.state := 'new'; r customers%ROWTYPE;
BEGIN
    FOREACH word IN ARRAY regexp_split_to_array(coalesce(t, ''), '\d') LOOP
        parts[cardinality(parts) + 1] := lower(word);
    END LOOP;
    SELECT 'paid', 1 INTO kind, r.id;
    RETURN array_to_string(parts, sep) || extract(day FROM date '2024-01-02') || trim(BOTH FROM ' x ');
EXCEPTION WHEN others THEN RAISE;
END $$;
CREATE FUNCTION fib(n int) RETURNS int STABLE LANGUAGE plpgsql AS
    'BEGIN RETURN CASE WHEN n < 2 THEN n ELSE fib(n - 1) + fib(n - 2) END; END';
CREATE FUNCTION full_name(c customers) RETURNS text STABLE LANGUAGE sql RETURN c.first || ' ' || c.last;
CREATE FUNCTION me() RETURNS int STABLE LANGUAGE sql
    AS $$ SELECT coalesce(current_setting('app.me', true), '4')::int $$;
CREATE FUNCTION field(r anyelement, name text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE v text; BEGIN EXECUTE format('SELECT ($1).%I::text', name) INTO v USING r; RETURN v; END $$;
CREATE FUNCTION days(n int) RETURNS TABLE (day int, twice int) LANGUAGE plpgsql AS $$
BEGIN FOR i IN 1..n LOOP day := i; twice := 2 * i; RETURN NEXT; END LOOP; END $$;
CREATE FUNCTION biggest(VARIADIC xs numeric[]) RETURNS numeric LANGUAGE sql AS 'SELECT max(x) FROM unnest(xs) x';
CREATE FUNCTION plus(a numeric, b numeric) RETURNS numeric LANGUAGE sql AS 'SELECT coalesce(a, 0) + b';
CREATE AGGREGATE add_up(numeric) (sfunc = plus, stype = numeric);

-- These read only replicated tables.
CREATE FUNCTION in_eur(amount numeric, code text) RETURNS numeric STABLE LANGUAGE sql
    AS 'SELECT amount * rate FROM rates WHERE rates.code = in_eur.code';
CREATE FUNCTION codes() RETURNS SETOF rates LANGUAGE sql BEGIN ATOMIC SELECT * FROM rates; END;
CREATE FUNCTION private.is_on(text) RETURNS bool LANGUAGE sql AS 'SELECT is_on FROM private.flags WHERE name = $1';
CREATE FUNCTION beta() RETURNS bool SECURITY DEFINER SET search_path = private LANGUAGE plpgsql AS $$
BEGIN RETURN is_on('beta') AND EXISTS (SELECT FROM flags); END $$;
CREATE OPERATOR ## (leftarg = numeric, rightarg = text, function = in_eur);

-- These read the rows of one key.
CREATE FUNCTION spent(int) RETURNS numeric STABLE LANGUAGE sql AS 'SELECT sum(total) FROM orders WHERE customer_id = $1';
CREATE FUNCTION spent(text) RETURNS numeric STABLE LANGUAGE sql AS 'SELECT length($1)';
CREATE FUNCTION balance(p_customer int, p_until date DEFAULT '2024-02-01') RETURNS numeric LANGUAGE plpgsql AS $$
DECLARE v_due numeric(8, 2); v_items int; v_code text;
BEGIN
    SELECT code INTO v_code FROM customers WHERE id = p_customer;
    IF NOT FOUND THEN RETURN -1; END IF;
    SELECT coalesce(sum(total), 0) INTO v_due FROM paid WHERE customer_id = p_customer AND placed <= p_until;
    SELECT count(*) INTO v_items FROM orders o JOIN items i ON i.order_id = o.id WHERE o.customer_id = p_customer;
    RETURN coalesce(in_eur(v_due, v_code), 0) + v_items;
END $$;
CREATE FUNCTION order_count(customers) RETURNS bigint STABLE LANGUAGE sql
    AS 'SELECT count(*) FROM orders WHERE customer_id = $1.id';
CREATE FUNCTION orders_of(c int) RETURNS SETOF orders STABLE STRICT LANGUAGE sql
    AS 'SELECT * FROM orders WHERE customer_id = c';
CREATE FUNCTION history(int) RETURNS TABLE (nth int, amount numeric) LANGUAGE plpgsql AS $$
DECLARE who ALIAS FOR $1; o record;
BEGIN
    nth := 0;
    FOR o IN SELECT * FROM orders WHERE customer_id = who ORDER BY id LOOP
        nth := nth + 1; amount := (SELECT sum(price) FROM items WHERE order_id = o.id); RETURN NEXT;
    END LOOP;
END $$;
CREATE FUNCTION item_total(o int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$
DECLARE n int; BEGIN SELECT sum(price) INTO n FROM items WHERE order_id = o; RETURN coalesce(n, 0); END $$;
CREATE FUNCTION product_name(p int) RETURNS text LANGUAGE plpgsql AS $$
DECLARE r products; BEGIN SELECT * INTO r FROM products WHERE id = p; RETURN coalesce(r.name, '?'); END $$;
CREATE FUNCTION is_big(c int DEFAULT me()) RETURNS bool LANGUAGE plpgsql AS $$
DECLARE who int := c; BEGIN IF spent(who) > 120 THEN RETURN true; END IF; RETURN false; END $$;
CREATE FUNCTION my_orders() RETURNS int LANGUAGE plpgsql AS $$
DECLARE n int; BEGIN SELECT count(*) INTO STRICT n FROM orders WHERE customer_id = me(); RETURN n; END $$;
CREATE VIEW totals AS SELECT customer_id, sum(total) FROM orders GROUP BY 1;
CREATE FUNCTION total_of(c int) RETURNS numeric LANGUAGE plpgsql AS $$
DECLARE x numeric; BEGIN SELECT sum INTO x FROM totals WHERE customer_id = c; RETURN coalesce(x, 0); END $$;
CREATE FUNCTION counted(c int) RETURNS int LANGUAGE plpgsql AS $$
DECLARE n int; BEGIN EXECUTE 'SELECT count(*) FROM orders WHERE customer_id = $1' INTO n USING c; RETURN n; END $$;
CREATE FUNCTION nested(c int, n int) RETURNS int LANGUAGE plpgsql AS $$
BEGIN IF n = 0 THEN RETURN counted(c); END IF; RETURN 1 + nested(c, n - 1); END $$;
CREATE FUNCTION buyer(p_order int) RETURNS text LANGUAGE plpgsql AS $$
DECLARE c int; BEGIN SELECT customer_id INTO c FROM orders WHERE id = p_order;
    RETURN (SELECT first FROM customers WHERE id = c); END $$;
CREATE FUNCTION summary(o orders) RETURNS text LANGUAGE plpgsql AS $$
BEGIN IF o.total < 5 THEN RETURN ''; END IF;
    RETURN (SELECT first FROM customers WHERE id = o.customer_id) || item_total(o.id); END $$;

-- These are one query, which reads more than that.
CREATE FUNCTION sold(p int) RETURNS bigint IMMUTABLE LANGUAGE sql AS 'SELECT count(*) FROM orders WHERE product_id = p';
CREATE FUNCTION orders_with(p int) RETURNS SETOF int LANGUAGE sql AS 'SELECT id FROM orders WHERE product_id = p';
CREATE FUNCTION revenue() RETURNS numeric LANGUAGE sql RETURN (SELECT sum(total) FROM orders);
CREATE FUNCTION latest(id int) RETURNS int STRICT LANGUAGE sql
    AS 'SELECT id FROM orders WHERE product_id = latest.id ORDER BY placed DESC';
CREATE FUNCTION best(n int) RETURNS TABLE (who int, amount numeric) LANGUAGE plpgsql AS $$
BEGIN RETURN QUERY SELECT customer_id, sum(total) FROM orders GROUP BY 1 ORDER BY 2 DESC LIMIT n; END $$;
CREATE FUNCTION named(pattern text) RETURNS SETOF customers STABLE LANGUAGE sql
    AS 'SELECT * FROM customers WHERE last LIKE pattern';
CREATE FUNCTION referred(c customers) RETURNS int LANGUAGE plpgsql AS $$
DECLARE n int; BEGIN SELECT count(*) INTO n FROM customers WHERE referrer = c.id; RETURN n; END $$;
CREATE FUNCTION rounded() RETURNS numeric LANGUAGE plpgsql AS $$
DECLARE n int; BEGIN SELECT avg(total) INTO n FROM orders; RETURN n; END $$;

-- No shard can run these.
CREATE FUNCTION share(c int) RETURNS numeric IMMUTABLE LANGUAGE plpgsql AS $$
DECLARE whole numeric; BEGIN whole := revenue(); RETURN round(spent(c) / whole, 3); END $$;
CREATE FUNCTION next_one(c int) RETURNS text LANGUAGE plpgsql AS $$
BEGIN c := c + 1; RETURN (SELECT first FROM customers WHERE id = c); END $$;
CREATE FUNCTION depth(c int) RETURNS int LANGUAGE plpgsql AS $$
DECLARE up int; BEGIN SELECT referrer INTO up FROM customers WHERE id = c;
    RETURN CASE WHEN up IS NULL THEN 0 ELSE 1 + depth(up) END; END $$;
CREATE FUNCTION rows_in(name text) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$
DECLARE n int; BEGIN EXECUTE format('SELECT count(*) FROM %I', name) INTO n; RETURN n; END $$;
CREATE FUNCTION by_default() RETURNS int LANGUAGE plpgsql AS $$
DECLARE r record := (SELECT o FROM orders o ORDER BY id LIMIT 1); BEGIN RETURN r.id; END $$;
CREATE FUNCTION of_all(n numeric DEFAULT revenue()) RETURNS numeric IMMUTABLE LANGUAGE sql RETURN n;
CREATE FUNCTION add_sold(a bigint, p int) RETURNS bigint LANGUAGE sql RETURN coalesce(a, 0) + sold(p);
CREATE AGGREGATE all_sold(int) (sfunc = add_sold, stype = bigint);
CREATE OPERATOR @# (rightarg = int, function = sold);
CREATE DOMAIN popular AS int CHECK (sold(VALUE) > 3);
CREATE TYPE product_ref AS (id int);
CREATE FUNCTION ref_sold(product_ref) RETURNS bigint LANGUAGE sql RETURN sold($1.id);
CREATE CAST (product_ref AS bigint) WITH FUNCTION ref_sold;

-- These write.
CREATE FUNCTION visit(c int, what text) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO visits VALUES (c, what);
    UPDATE customers SET last = what WHERE id = c;
    RETURN (SELECT count(*) FROM visits WHERE customer_id = c);
END $$;
CREATE FUNCTION first_of(c int) RETURNS text STABLE LANGUAGE plpgsql AS
    'DECLARE found_it text; BEGIN SELECT first INTO STRICT found_it FROM customers WHERE id = c; RETURN found_it; END';
CREATE FUNCTION forget() RETURNS void LANGUAGE sql AS 'DELETE FROM visits';
CREATE FUNCTION devalue() RETURNS void LANGUAGE sql AS 'UPDATE rates SET rate = 0';
