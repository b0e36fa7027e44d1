import java.sql.*;

/** Prints what a BI tool learns of the schema `public`, but for the database's name. */
public class Metadata {
    public static void main(String[] args) throws SQLException {
        try (Connection connection = DriverManager.getConnection(args[0], args[1], args[2])) {
            DatabaseMetaData about = connection.getMetaData();
            try (ResultSet catalogs = about.getCatalogs()) {
                boolean found = false;
                while (catalogs.next()) found |= catalogs.getString(1).equals(connection.getCatalog());
                System.out.println(found + " " + connection.getSchema());
            }
            print(about.getSchemas());
            print(about.getTables(null, null, "%", new String[] {"TABLE", "VIEW"}));
            print(about.getColumns(null, "public", "%", "%"));
            print(about.getFunctions(null, "public", "%"));
            for (int n = 3; n < args.length; n++) {
                print(about.getPrimaryKeys(null, "public", args[n]));
                print(about.getImportedKeys(null, "public", args[n]));
                print(about.getIndexInfo(null, "public", args[n], false, true));
                String sql = "SELECT * FROM \"public\".\"" + args[n] + "\"";
                try (ResultSet rows = connection.createStatement().executeQuery(sql)) {
                    ResultSetMetaData columns = rows.getMetaData();
                    for (int c = 1; c <= columns.getColumnCount(); c++)
                        System.out.println(columns.getColumnName(c) + " " + columns.getColumnTypeName(c));
                }
            }
        }
    }

    static void print(ResultSet rows) throws SQLException {
        ResultSetMetaData columns = rows.getMetaData();
        while (rows.next()) {
            for (int c = 1; c <= columns.getColumnCount(); c++)
                if (!columns.getColumnName(c).matches("(?i).*(_cat|_catalog|specific_name|cardinality|pages)"))
                    System.out.print(rows.getString(c) + "|");
            System.out.println();
        }
    }
}
