import java.math.BigDecimal;
import java.sql.*;
import java.util.Arrays;

/** Prints what pgJDBC sees of one script. Its arguments are a URL, a user and a password. */
public class Report {
    public static void main(String[] args) throws SQLException {
        try (Connection c = DriverManager.getConnection(args[0], args[1], args[2])) {
            System.out.println(c.isValid(20) + " " + c.getTransactionIsolation());
            PreparedStatement find = c.prepareStatement(
                "SELECT t.*, a / 3.0, ?::numeric, timestamptz '2020-01-02 03:04Z' FROM t WHERE k = ?");
            for (int k = 1; k <= 8; k++) {  // from the fifth run it is named, and then binary
                find.setBigDecimal(1, new BigDecimal("1.50"));
                find.setInt(2, k);
                print(find.executeQuery());
            }
            PreparedStatement add = c.prepareStatement("INSERT INTO t (k, a) VALUES (?, ?)");
            for (int first : new int[] {10, 400, 390}) {
                for (int k = first; k < first + 300; k++) {
                    add.setLong(1, k);
                    add.setNull(2, Types.INTEGER);
                    add.addBatch();
                }
                try {
                    System.out.println(Arrays.stream(add.executeBatch()).sum());
                } catch (BatchUpdateException e) {
                    System.out.println(e.getSQLState());
                }
            }
            c.setAutoCommit(false);
            c.setTransactionIsolation(Connection.TRANSACTION_REPEATABLE_READ);
            Statement reading = c.createStatement(), other = c.createStatement();
            reading.setFetchSize(7);
            ResultSet rows = reading.executeQuery("SELECT k, a FROM t WHERE k < 40 ORDER BY k");
            while (rows.next()) {
                int changed = other.executeUpdate("UPDATE t SET a = 0 WHERE k = 1 + " + rows.getInt(1));
                System.out.println(rows.getInt(1) + " " + rows.getObject(2) + " " + changed);
            }
            Savepoint before = c.setSavepoint();
            try {
                other.execute("INSERT INTO t VALUES (1)");
            } catch (SQLException e) {
                System.out.println(e.getSQLState());
                c.rollback(before);
            }
            c.commit();
            c.setAutoCommit(true);
            other.execute("ALTER TABLE t ADD c int DEFAULT 4");
            print(find.executeQuery());  // the driver prepares it again
            other.execute("INSERT INTO t (k) VALUES (9)", Statement.RETURN_GENERATED_KEYS);
            print(other.getGeneratedKeys());
            other.setMaxRows(2);
            print(other.executeQuery("SELECT k FROM t ORDER BY k DESC"));
            other.setQueryTimeout(1);
            try {
                other.execute("SELECT pg_sleep(60)");
            } catch (SQLException e) {
                System.out.println(e.getSQLState());
            }
            c.setClientInfo("ApplicationName", "report");
            c.setReadOnly(true);
            c.setAutoCommit(false);
            try {
                other.execute("DELETE FROM t");
            } catch (SQLException e) {
                System.out.println(e.getSQLState() + " " + c.getClientInfo("ApplicationName"));
            }
        }
    }

    static void print(ResultSet rows) throws SQLException {
        ResultSetMetaData columns = rows.getMetaData();
        while (rows.next()) {
            for (int n = 1; n <= columns.getColumnCount(); n++) {
                System.out.print(columns.getColumnTypeName(n) + " " + rows.getObject(n) + "; ");
            }
            System.out.println();
        }
    }
}
